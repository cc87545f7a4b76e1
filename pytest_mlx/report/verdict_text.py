"""Verdicts in words: the change, its interval, and what else differs from the baseline."""

import shlex
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_mlx.judge.differences import Difference
from pytest_mlx.judge.lines import slower_functions
from pytest_mlx.judge.memory import FigureChange
from pytest_mlx.judge.verdicts import Interval, TimeChange, Verdict
from pytest_mlx.report import line_text
from pytest_mlx.report.formatting import (
    Rate,
    duration,
    per_second,
    percent,
    signed_percent,
    significant,
    size,
)
from pytest_mlx.report.work_text import work_fields
from pytest_mlx.results.records import Against, Cause, Change, Result, Run, typeable

_BETTER, _WORSE = ("faster", "less", "smaller"), ("slower", "more", "larger")


def with_verdict(result: Result, verdict: Verdict, run: Run) -> Result:
    """Return the result with this verdict in its stored form, in place of any that it had."""
    reasons = known_slowdown_causes(run.conditions) if verdict.time in ("slower", "inconclusive") else []
    if trade := describe_trade(verdict):
        reasons.insert(0, trade)
    if verdict.reason:
        reasons.append(verdict.reason)
    if verdict.other_method and verdict.timed:  # else the reason about its work says so
        reasons.append("its saved times are by an earlier measuring method, which saw other work")
    if verdict.accepted_reason:
        reasons.append(f"accepted: {verdict.accepted_reason}")
    memory = verdict.memory
    changed = _memory_figures(verdict, "larger") + _memory_figures(verdict, "smaller")
    return replace(
        result,
        verdict=verdict.time,
        reason="; ".join(reasons) or None,
        change=to_change(verdict.change) if verdict.change else None,
        memory_verdict=memory.verdict if memory else None,
        baseline_memory_bytes=memory.baseline.peak if memory and memory.baseline else None,
        memory_reason="; ".join(map(describe_figure, changed)) or None,
        **work_fields(verdict),
        causes=_causes(result, verdict),
        against=verdict.against,
        anchor=verdict.anchor,
        acceptances=verdict.acceptances,
    )


def _causes(result: Result, verdict: Verdict) -> tuple[Cause, ...]:
    """Return the source lines behind a change in work, time or memory, the likeliest first."""
    work, change, slower = verdict.work, verdict.change, verdict.time == "slower"
    causes: list[Cause] = []
    if (
        work
        and work.counted_alike
        and work.verdict in (("more", "same", None) if slower else ("more", "less"))
    ):
        causes += line_text.work_causes(work)
    functions = verdict.functions or result.functions
    if change and slower and functions and verdict.baseline_functions is not None:
        slowdown_seconds = change.seconds - change.baseline_seconds
        profiles = verdict.baseline_functions, functions
        python = line_text.python_causes(*profiles, slowdown_seconds)
        growth = sum(now.seconds - was for now, was in slower_functions(*profiles, slowdown_seconds))
        mostly_python = growth >= slowdown_seconds / 2 and not (work and work.verdict == "more")
        causes = [*python, *causes] if mostly_python else [*causes, *python]
    # No line of the call holds its inputs.
    grown = {figure.name for figure in _memory_figures(verdict, "larger")} - {"input"}
    if grown and work and work.baseline and work.verdict:
        causes += line_text.memory_causes(work.baseline, work.work, retained="peak" not in grown)
    return tuple(causes)


def _memory_figures(verdict: Verdict, direction: str) -> list[FigureChange]:
    compared = verdict.memory.compared() if verdict.memory else []
    return [figure for figure in compared if figure.verdict == direction]


def describe_trade(verdict: Verdict) -> str | None:
    """Like "38% faster; 24% more memory". None unless one thing has improved and another has worsened."""

    def changes(time: str, work: str, memory: str) -> Iterator[str]:
        if verdict.change and verdict.time == time:
            yield f"{percent(abs(verdict.change.interval.estimate))} {time}"
        if verdict.work and verdict.work.verdict == work:
            yield f"{percent(abs(verdict.work.estimate or 0))} {work} work"
        if figures := _memory_figures(verdict, memory):
            name, _, now, before = max(
                figures, key=lambda figure: abs(figure.now_bytes - figure.baseline_bytes)
            )
            amount = percent(abs(now / before - 1)) if now < 10 * before else size(now - before)
            yield f"{amount} {work} {'' if name == 'peak' else f'{name} '}memory"

    gains, losses = (", ".join(changes(*words)) for words in (_BETTER, _WORSE))
    return f"{gains}; {losses}" if gains and losses else None


def to_change(change: TimeChange) -> Change:
    """Return the stored form, in which the differences are text."""
    return Change(
        **vars(change.interval),
        tolerance=change.tolerance,
        seconds=change.seconds,
        statistic=change.statistic,
        baseline_seconds=change.baseline_seconds,
        baseline_runs=change.baseline_runs,
        baseline_commit=change.baseline_commit,
        versions=tuple(map(describe_difference, change.versions)),
        conditions=tuple(map(describe_difference, change.conditions)),
    )


def accept_command(result_id: str) -> str:
    return f"pytest-mlx accept {shlex.quote(typeable(result_id))} --reason=WHY"


def describe_difference(difference: Difference) -> str:
    return f"{difference.name} {difference.before or 'unset'} -> {difference.after or 'unset'}"


def describe_interval(change: Change | Interval) -> str:
    """Like "+12.0% (+3.1% to +21.7%)"."""
    return (
        f"{signed_percent(change.estimate)} ({signed_percent(change.low)} to {signed_percent(change.high)})"
    )


def describe_times(change: Change, result: Result) -> str:
    """Like "1.00 ms -> 1.12 ms": the two times of which the change is the ratio, or the two rates."""
    before = change.baseline_seconds
    after = change.seconds or result.seconds or before * (1 + change.estimate)
    times = " -> ".join(
        str(Rate(1 / seconds, per_second(result))) if result.rate_of else duration(seconds)
        for seconds in (before, after)
    )
    return f"fastest round {times}" if change.statistic == "fastest" else times


def describe_change(result: Result) -> str:
    """Return the body of the message for a result that fails on its time."""
    change, bytes_per_call, paired = result.change, result.bytes, result.against is not None
    assert change is not None

    def timed(seconds: float) -> str:
        if result.rate_of:
            return str(Rate(1 / seconds, per_second(result)))
        rate = f" ({significant(bytes_per_call / seconds / 1e9)} GB/s)" if bytes_per_call else ""
        return duration(seconds) + rate

    commit = f"commit {change.baseline_commit[:12]}" if change.baseline_commit else None
    if paired:
        source = f"{change.baseline_runs} pairs of processes, {commit or 'in the other environment'}"
    else:
        runs = f"{change.baseline_runs} saved run{'s' * (change.baseline_runs != 1)}"
        source = f"{runs}, {commit or 'commit unknown'}"
    lines = [
        f"{signed_percent(change.estimate)}{' in time per item' if result.rate_of else ''} "
        f"(interval {signed_percent(change.low)} to "
        f"{signed_percent(change.high)}; tolerance {percent(change.tolerance)})",
        "fastest round "
        * (change.statistic == "fastest")
        + f"now {timed(change.baseline_seconds * (1 + change.estimate))}; "
        f"{'base' if paired else 'baseline'} {timed(change.baseline_seconds)}, from {source}",
        *change.versions,
        *change.conditions,
    ]
    return "\n  ".join(lines)


def describe_figure(figure: FigureChange) -> str:
    now, before = size(figure.now_bytes), size(figure.baseline_bytes)
    return f"{figure.name} memory is {figure.verdict}: {now} against a baseline of {before}"


def describe_sensitivity(changes: Iterable[Change]) -> str | None:
    """Say how large a slowdown the history can show, if that is more than the tolerance."""
    # A slowdown counts once the interval's lower end is above zero.
    least = [(1 + one.estimate) / (1 + one.low) - 1 for one in changes if _is_wide(one)]
    if not least:
        return None
    usual, most = percent(statistics.median(least)), percent(max(least))
    return (
        f"For {len(least)} benchmark{'s' * (len(least) != 1)}, this history is too short or too noisy for "
        f"the tolerance: it can show a slowdown of {usual} or more{f' ({most} at worst)' * (most != usual)}. "
        "--mlx-against=REF sees smaller ones."
    )


def describe_base(against: Against, timed: bool) -> str:
    commit = f"commit {against.commit[:12]}" if against.commit else "this tree"
    how = "Measured in turns" if timed else "Counted"
    return f"{how} against {commit}{f' under {against.python}' if against.python else ''}."


def describe_inconclusive(changes: Sequence[Change]) -> str | None:
    """Say what a paired run's inconclusive verdicts leave open."""
    if not changes:
        return None
    return (
        f"{len(changes)} benchmark{'s' * (len(changes) != 1)} stayed inconclusive: a slowdown of up to "
        f"{percent(max(0, *(one.high for one in changes)))} is not ruled out. "
        "A higher --mlx-against-time narrows that."
    )


def _is_wide(change: Change) -> bool:
    return change.low > -1 and (1 + change.estimate) / (1 + change.low) > 1 + change.tolerance


def known_slowdown_causes(conditions: Mapping[str, str]) -> list[str]:
    validation = any(
        conditions.get(one, "0") != "0" for one in ("METAL_DEVICE_WRAPPER_TYPE", "MTL_DEBUG_LAYER")
    )
    known = {
        "it runs on battery": conditions.get("power") == "battery",
        "low power mode is on": "low power mode" in conditions,
        "Metal's validation layer is on": validation,
    }
    return [text for text, holds in known.items() if holds]
