"""Counted work in words: what a call does, and how that differs from its baseline."""

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.judge.work import (
    NO_OPERATION,
    OperationChange,
    WorkChange,
    is_steady,
    steady_figure,
)
from pytest_mlx.counting.work import FIGURES, VIEWS, Work
from pytest_mlx.report.formatting import percent, rates, signed_percent, significant, size
from pytest_mlx.results.records import Result, Run

_NOUNS = {"operations": "operations", "flops": "FLOPs", "bytes": "bytes"}
_NAMED_OPERATIONS = 3
_NAMED_MISSING = 3
_MISDECLARED_RATIO = 2
_LEAST_RATIO = 0.01  # of a total that is worth naming


def work_fields(verdict: Verdict) -> dict[str, Any]:
    """Return the stored form of a verdict on work, as fields of Result."""
    if (change := verdict.work) is None:
        return {"work_verdict": None, "work_change": None, "work_compared": (), "work_reason": None}
    # Without a time, work is the main verdict, and its absence must be explained.
    unjudged = not verdict.timed and change.verdict is None
    explained = verdict.time == "slower" or change.verdict in ("more", "less") or unjudged
    return {
        "work_verdict": change.verdict,
        "work_change": change.estimate if change.verdict else None,
        "work_compared": change.compared if change.verdict else (),
        "work_reason": describe_reason(change) if explained else _describe_compared(change),
    }


def describe_work(work: Work) -> str:
    """Like "12 operations, 1.05 GFLOP, 4 MiB, 1 wait"."""
    figures = {
        "operations": _counted(work.operations, "operation"),
        "flops": flops(work.flops),
        "bytes": size(work.bytes),
    }
    parts = [text for figure, text in figures.items() if work.knows(figure)]
    if work.waits and work.knows("operations"):
        parts.append(_counted(work.waits, "wait"))
    return "; ".join(filter(None, [", ".join(parts), describe_unknown(work), _describe_varying(work)]))


def work_columns(work: Work | None) -> dict[str, str]:
    """Return a count's cells in a table, by heading."""
    figures = {"operations": "{:,}".format, "flops": flops, "bytes": size}
    return {
        _NOUNS[figure]: ""
        if work is None
        else text(getattr(work, figure))
        if work.knows(figure)
        else "unknown"
        for figure, text in figures.items()
    }


def describe_unknown(work: Work) -> str | None:
    """Like "FLOPs and bytes are unknown, because the function uses mx.checkpoint"."""
    if not (unknown := [_NOUNS[figure] for figure in FIGURES if not work.knows(figure)]):
        return None
    causes = " and ".join(work.missing[:_NAMED_MISSING])
    # An earlier release named what its count lacks, not the cause.
    return (
        f"{_listed(unknown)} are unknown, because {causes if work.unknown else f'the count lacks {causes}'}"
    )


def _describe_varying(work: Work) -> str | None:
    return "the count differs between calls or processes" if work.repeatable is False else None


def _describe_unsteady(work: Work) -> str:
    return _describe_varying(work) or describe_unknown(work) or "the count was not repeated"


def _describe_compared(change: WorkChange) -> str | None:
    """Say which figures a verdict rests on, unless it is all of them."""
    if change.baseline is None or not change.verdict or change.compared == FIGURES:
        return None
    unknown = describe_unknown(change.work) or f"in the baseline, {describe_unknown(change.baseline)}"
    compared = _listed(["operations", "waits", *(_NOUNS[figure] for figure in change.compared[1:])])
    return f"only {compared} were compared: {unknown}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def flops(count: float) -> str:
    for unit, scale in (("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6)):
        if count >= scale:
            return f"{significant(count / scale)} {unit}"
    return f"{count:,.0f} FLOP"


def describe_estimates(run: Run, every_rate: bool = False) -> str | None:
    """Explain the mark, if a report has it. A table shows only the first of a benchmark's rates."""
    marked = any(
        rate.estimated for result in run.results for rate in rates(result)[: None if every_rate else 1]
    )
    return "A rate marked ~ is estimated from the counted work." if marked else None


def describe_verdict(result: Result) -> str | None:
    """Like "more work (+12.0%): 2 more Matmul"; for a slower result, what its work says of the cause."""
    if result.work_verdict in ("more", "less"):
        return f"{result.work_verdict} work ({signed_percent(result.work_change or 0)}): {result.work_reason}"
    return result.work_reason


def describe_misdeclared(result: Result) -> str | None:
    work, declared = result.work, result.flops
    if not (declared and work and work.operations) or steady_figure(work, "flops") is None:
        return None
    if work.flops / _MISDECLARED_RATIO <= declared <= work.flops * _MISDECLARED_RATIO:
        return None
    return f"flops is declared as {declared:,}, but MLX's graph for one call has {work.flops:,}"


def describe_more_work(change: WorkChange) -> str:
    commit = f", against commit {change.baseline_commit[:12]}" if change.baseline_commit else ""
    estimate, tolerance = signed_percent(change.estimate or 0), percent(change.tolerance)
    return f"more work: {estimate} in estimated cost (tolerance {tolerance}){commit}"


def describe_reason(change: WorkChange) -> str | None:
    """Name the largest differences from the baseline, or say that there are none."""
    work, baseline = change.work, change.baseline
    if not is_steady(work):
        return f"the work cannot be compared: {_describe_unsteady(work)}"
    if baseline is None:
        return None
    if not is_steady(baseline):
        return f"the work cannot be compared: in the baseline, {_describe_unsteady(baseline)}"
    differences = "; ".join([*_causes(change, baseline), *_totals(change, baseline)])
    if not change.counted_alike:
        other = "counted with another MLX, backend or version of pytest-mlx"
        return f"{differences} ({other})" if differences else f"the work cannot be compared: it was {other}"
    if partly := _describe_compared(change):
        return f"{differences or 'the same work'}; {partly}"
    if not differences:
        return "the work is the same, which points at the machine, MLX or Python"
    return f"nearly the same work: {differences}" if change.verdict == "same" else differences


def _causes(change: WorkChange, baseline: Work) -> Iterator[str]:
    work, changed = change.work, change.by_operation()
    if work.waits != baseline.waits:
        yield f"{_counted(work.waits, 'wait')} for MLX (mx.eval, .item() or the like), was {baseline.waits:,}"
    regions, before = (one.by_operation.get("Compiled", NO_OPERATION).calls for one in (work, baseline))
    if regions < before and work.operations > baseline.operations:
        yield f"less is fused by mx.compile: {_counted(regions, 'region')}, was {before:,}"
        changed = [one for one in changed if one.name != "Compiled"]
    views = [one for one in changed if _is_free_view(one)]
    changed = [one for one in changed if one not in views]
    # Each still has to be dispatched, which matters only if nothing else has changed.
    if not changed and (added := sum(one.after.calls - one.before.calls for one in views)):
        noun = "more view" if added > 0 else "fewer view"
        yield f"{_counted(abs(added), noun)} (reshapes, slices and the like)"
    named = changed[:_NAMED_OPERATIONS]
    # A change of type explains the conversions that come with it, however small it is by itself.
    retyped = next((one for one in changed if _is_retyped(one)), None)
    yield from map(_describe_operation, dict.fromkeys([retyped, *named] if retyped else named))


def _is_free_view(change: OperationChange) -> bool:
    return change.name in VIEWS and change.before.bytes == change.after.bytes


def _is_retyped(one: OperationChange) -> bool:
    return bool(one.before.flops and one.after.flops) and one.before.dtypes != one.after.dtypes


def _describe_operation(one: OperationChange) -> str:
    name, before, after = one
    if before.dtypes and after.dtypes and set(before.dtypes) != set(after.dtypes) and name != "AsType":
        return f"{name} now runs in {' and '.join(after.dtypes)}, was {' and '.join(before.dtypes)}"
    if added := after.calls - before.calls:
        moved = after.bytes - before.bytes
        if moved * added < 0:
            return (
                f"{name} moves {size(after.bytes)} in {_counted(after.calls, 'call')}, "
                f"was {size(before.bytes)} in {before.calls:,}"
            )
        amount = f" ({'+' if moved > 0 else '-'}{size(abs(moved))})" if moved else ""
        return f"{abs(added):,} {'more' if added > 0 else 'fewer'} {name}{amount}"
    if after.flops != before.flops:
        return f"{name} does {flops(after.flops)}, was {flops(before.flops)}"
    return f"{name} moves {size(after.bytes)}, was {size(before.bytes)}"


def _totals(change: WorkChange, baseline: Work) -> Iterator[str]:
    for figure in ("bytes", "flops"):
        now, before = getattr(change.work, figure), getattr(baseline, figure)
        if figure in change.compared and before and abs(now / before - 1) >= _LEAST_RATIO:
            yield f"{significant(now / before)} times the {_NOUNS[figure]}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
