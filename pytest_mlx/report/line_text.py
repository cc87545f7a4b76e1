"""The source lines behind a change, in words. Failures, reports, `timeline` and `bisect` share them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_mlx.judge import lines
from pytest_mlx.judge.lines import NO_WORK, LineChange
from pytest_mlx.judge.work import WorkChange
from pytest_mlx.counting.work import LineWork, OperationWork, Work
from pytest_mlx.profiling.profile import FunctionTime
from pytest_mlx.report.formatting import duration, one_line, percent, significant, size
from pytest_mlx.results.records import Cause

_NAMED_KINDS = 3


def where(cause: Cause) -> str:
    return f"{cause.file or cause.path}:{cause.line}"


def describe_cause(cause: Cause) -> str:
    """Like "17% more work at sample_utils.py:215, in apply_top_p"."""
    return one_line(
        f"{cause.amount} at {where(cause)}" + (f", in {cause.function}" if cause.function else "")
    )


def describe_causes(causes: Sequence[Cause]) -> list[str]:
    """Return two lines for each: how much and where, then the source text and what has changed there."""
    text = []
    for cause in causes:
        text.append(describe_cause(cause))
        text.append("    " + one_line("      ".join(filter(None, (cause.source, cause.detail)))))
    return text


def work_causes(change: WorkChange) -> tuple[Cause, ...]:
    """Return the lines that have added most work; or, if the verdict is "less", that have saved most."""
    if change.baseline is None or change.work == change.baseline:
        return ()
    changes = lines.match_lines(change.baseline, change.work)
    if change.estimate is None:  # as after a wait inside a gradient, which ends the count
        waiting = [line for line in changes if line.after.waits and not line.before.waits]
        return tuple(_cause("work", line, "a new wait", "") for line in waiting[: lines.MOST_NAMED])
    weights = change.weights.only(change.compared)

    def cost(line: LineWork) -> float:
        operations = OperationWork(line.operations, line.flops, line.bytes)
        return weights.of_operation(operations) + line.waits * weights.wait_seconds

    total = sum(cost(line.before) for line in changes) + change.weights.wait_seconds
    about = "about " if min(map(lines.coverage, (change.work, change.baseline))) < 1 else ""
    sign, word = (-1, "less") if change.verdict == "less" else (1, "more")
    causes = [
        _cause("work", line, f"{about}{percent(amount / total)} {word} work", _difference(line, about))
        for line, amount in lines.largest_growth(changes, lambda line: sign * cost(line))
    ]
    if sign > 0 and (promoted := lines.first_promoted(changes)):
        now, was = promoted.after.result_dtype, promoted.before.result_dtype
        first = _cause("promotion", promoted, f"{now} begins", f"gives {now}, was {was}" if was else "new")
        causes = [first, *(cause for cause in causes if where(cause) != where(first))]
    return tuple(causes[: lines.MOST_NAMED])


def memory_causes(before: Work, after: Work, retained: bool = False) -> tuple[Cause, ...]:
    """Return the lines whose arrays hold more at the peak of a call, or after it."""
    moment = "after the call" if retained else "at the peak"
    growths = lines.largest_growth(
        lines.match_lines(before, after), lambda line: line.retained_bytes if retained else line.peak_bytes
    )
    return tuple(
        _cause("memory", line, f"about {size(amount)} more {moment}", "new" if line.before is NO_WORK else "")
        for line, amount in growths
    )


def python_causes(
    before: Sequence[FunctionTime], after: Sequence[FunctionTime], slowdown_seconds: float
) -> tuple[Cause, ...]:
    """Return the Python functions whose own time has grown."""
    return tuple(
        Cause(
            "python",
            now.path,
            now.line,
            now.function,
            amount=f"up to {duration(now.seconds - was)} more Python",  # cProfile slows it
            detail=f"own time under cProfile: {duration(now.seconds)}, "
            + (f"was {duration(was)}" if was else "was too short to list"),
        )
        for now, was in lines.slower_functions(before, after, slowdown_seconds)
    )


def _cause(kind: str, change: LineChange, amount: str, detail: str) -> Cause:
    path, _, number = change.key.rpartition(":")
    line = change.before if change.after is NO_WORK else change.after
    cause = Cause(
        kind, path, int(number) if number.isdecimal() else 0, line.function, amount, line.source, detail
    )
    return replace(cause, function=f"{line.function} (backward pass)") if line.backward else cause


def _difference(change: LineChange, about: str) -> str:
    _, before, after = change
    if before is NO_WORK or after is NO_WORK:
        state, line = ("new", after) if before is NO_WORK else ("gone", before)
        counts = sorted(_counts(line).items(), key=lambda count: -count[1])[:_NAMED_KINDS]
        return f"{state}: {about}" + (", ".join(f"{calls:,} {name}" for name, calls in counts) or "views")
    return about + ", ".join(_edits(before, after))


def _counts(line: LineWork) -> dict[str, int]:
    return ({"wait" if line.waits == 1 else "waits": line.waits} if line.waits else {}) | line.kinds


def _edits(before: LineWork, after: LineWork) -> Iterator[str]:
    if before.dtypes and after.dtypes and set(before.dtypes) != set(after.dtypes):
        yield f"runs in {' and '.join(after.dtypes)}, was {' and '.join(before.dtypes)}"
    if after.waits != before.waits:
        yield f"{after.waits:,} {'wait' if after.waits == 1 else 'waits'}, was {before.waits:,}"
    added = {
        name: after.kinds.get(name, 0) - before.kinds.get(name, 0) for name in after.kinds | before.kinds
    }
    changed = sorted(filter(added.get, added), key=lambda name: -abs(added[name]))
    for name in changed[:_NAMED_KINDS]:
        yield f"{abs(added[name]):,} {'more' if added[name] > 0 else 'fewer'} {name}"
    if not changed:
        for noun, now, was in (("FLOPs", after.flops, before.flops), ("bytes", after.bytes, before.bytes)):
            if was and now != was:
                yield f"{significant(now / was)} times the {noun}"
