"""Counted work in words: what a call or a line does, and how that differs from its baseline."""

from collections.abc import Iterator

from pytest_mlx.counting.work import FIGURES, METAL, VIEWS, LineWork, OperationWork, Work
from pytest_mlx.report.formatting import counted, flops, percent, significant, size

_NOUNS = {"operations": "operations", "flops": "FLOPs", "bytes": "bytes"}
_NAMED = 3
_LEAST_RATIO = 0.01  # of a total that is worth naming
_NONE = OperationWork(0, 0, 0)


def describe_work(work: Work) -> str:
    """Like "12 operations, 1.05 GFLOP, 4 MiB, 1 wait"."""
    figures = {
        "operations": counted(work.operations, "operation"),
        "flops": flops(work.flops),
        "bytes": size(work.bytes),
    }
    parts = [text for figure, text in figures.items() if work.knows(figure)]
    if work.waits and work.knows("operations"):
        parts.append(counted(work.waits, "wait"))
    varies = "the count differs from call to call" if work.repeatable is False else None
    return "; ".join(filter(None, [", ".join(parts), describe_unknown(work), _describe_sample(work), varies]))


def work_columns(work: Work | None) -> dict[str, str]:
    """Return a count's cells in a table, by heading."""
    if work is None:
        return dict.fromkeys(("Operations", "FLOPs", "Bytes", "Waits"), "")
    cells = {"Operations": f"{work.operations:,}", "FLOPs": flops(work.flops), "Bytes": size(work.bytes)}
    cells = {heading: text if work.knows(heading.lower()) else "unknown" for heading, text in cells.items()}
    return cells | {"Waits": f"{work.waits:,}" if work.knows("operations") else "unknown"}


def describe_unknown(work: Work) -> str | None:
    """Like "FLOPs and bytes are unknown, because the function uses mx.checkpoint"."""
    if not (unknown := [_NOUNS[figure] for figure in FIGURES if not work.knows(figure)]):
        return None
    listed = " and ".join(filter(None, [", ".join(unknown[:-1]), unknown[-1]]))
    return f"{listed} are unknown, because {' and '.join(work.missing[:_NAMED])}"


def describe_counts(before: Work, after: Work, explain: bool) -> tuple[str, ...]:
    """Say what a comparison lacks. With `explain`, name the largest differences, or say there are none."""
    parts = []
    if explain and before.knows("operations") and after.knows("operations"):
        parts = [*_differences(before, after), *filter(None, [_describe_sample(after)])]
        if before.does_as(after) and after.complete:
            parts = ["the work is the same, which points at the machine, MLX or Python"]
    if unknown := describe_unknown(after):
        parts.append(unknown)
    elif unknown := describe_unknown(before):
        parts.append(f"in the baseline, {unknown}")
    return tuple(parts)


def describe_line(before: LineWork | None, after: LineWork | None) -> str:
    """Like "new: 1 ArgSort", or "2.00 times the FLOPs"."""
    if before and after:
        return ", ".join(_line_differences(before, after))
    line = before or after
    assert line is not None
    counts = [f"{calls:,} {name}" for name, calls in sorted(line.kinds.items(), key=lambda count: -count[1])]
    if line.waits:
        counts.insert(0, counted(line.waits, "wait"))
    return f"{'gone' if before else 'new'}: {', '.join(counts[:_NAMED]) or 'views'}"


def _describe_sample(work: Work) -> str | None:
    if work.sample < 1:
        return f"FLOPs, bytes and lines are scaled up from {percent(work.sample)} of its operations"
    return None


def _differences(before: Work, after: Work) -> Iterator[str]:
    has_shapes = before.knows("bytes") and after.knows("bytes")
    changed = {}
    for name in sorted(before.by_operation | after.by_operation):
        was, now = (work.by_operation.get(name, _NONE) for work in (before, after))
        if not has_shapes:
            was, now = _NONE._replace(calls=was.calls), _NONE._replace(calls=now.calls)
        if was != now:
            changed[name] = was, now
    if after.waits != before.waits:
        yield f"{counted(after.waits, 'wait')} for MLX (mx.eval, .item() or the like), was {before.waits:,}"
    elif (overlapped := after.terms.get("overlapped", 0)) != (earlier := before.terms.get("overlapped", 0)):
        yield f"{counted(overlapped, 'wait')} behind mx.async_eval, was {earlier:,}"
    if after.terms.get("traced", 0) > before.terms.get("traced", 0):
        yield "mx.compile traces more at each call"
    regions_before, regions = changed.get("Compiled", (_NONE, _NONE))
    if regions.calls < regions_before.calls and after.operations > before.operations:
        yield f"less is fused by mx.compile: {counted(regions.calls, 'region')}, was {regions_before.calls:,}"
        del changed["Compiled"]
    views = [
        changed.pop(name)
        for name, (was, now) in list(changed.items())
        if name in VIEWS and was.bytes == now.bytes
    ]
    if not changed and (added := sum(now.calls - was.calls for was, now in views)):
        yield f"{counted(abs(added), 'more view' if added > 0 else 'fewer view')} (such as reshapes)"

    cost = (after.weights or METAL).of_operation
    names = sorted(
        changed, key=lambda name: -abs(cost(changed[name][1], name) - cost(changed[name][0], name))
    )
    # A change of type explains the conversions that come with it, however small it is by itself.
    retyped = [name for name in names if all(one.flops for one in changed[name]) and _retyped(*changed[name])]
    for name in dict.fromkeys([*retyped[:1], *names[:_NAMED]]):
        yield _describe_operation(name, *changed[name])
    if has_shapes:
        yield from _ratios(before, after)


def _describe_operation(name: str, before: OperationWork, after: OperationWork) -> str:
    if name != "AsType" and (retyped := _retyped(before, after)):
        return f"{name} now {retyped}"
    if added := after.calls - before.calls:
        moved = after.bytes - before.bytes
        amount = f" ({'+' if moved > 0 else '-'}{size(abs(moved))})" if moved else ""
        return _more_or_fewer(added, name) + amount
    if after.flops != before.flops:
        return f"{name} does {flops(after.flops)}, was {flops(before.flops)}"
    return f"{name} moves {size(after.bytes)}, was {size(before.bytes)}"


def _line_differences(before: LineWork, after: LineWork) -> Iterator[str]:
    yield from filter(None, [_retyped(before, after)])
    if after.waits != before.waits:
        yield f"{counted(after.waits, 'wait')}, was {before.waits:,}"
    added = {
        name: after.kinds.get(name, 0) - before.kinds.get(name, 0) for name in after.kinds | before.kinds
    }
    changed = sorted(filter(added.get, added), key=lambda name: -abs(added[name]))
    yield from (_more_or_fewer(added[name], name) for name in changed[:_NAMED])
    if not changed:
        yield from _ratios(before, after)


def _retyped(before: OperationWork | LineWork, after: OperationWork | LineWork) -> str | None:
    if before.dtypes and after.dtypes and set(before.dtypes) != set(after.dtypes):
        return f"runs in {' and '.join(after.dtypes)}, was {' and '.join(before.dtypes)}"
    return None


def _ratios(before: Work | LineWork, after: Work | LineWork) -> Iterator[str]:
    for noun, now, was in (("FLOPs", after.flops, before.flops), ("bytes", after.bytes, before.bytes)):
        if was and abs(now / was - 1) >= _LEAST_RATIO:
            yield f"{significant(now / was)} times the {noun}"


def _more_or_fewer(added: int, name: str) -> str:
    return f"{abs(added):,} {'more' if added > 0 else 'fewer'} {name}"
