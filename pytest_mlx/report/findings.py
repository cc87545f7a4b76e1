"""What every report says about a run, in plain text that each format then escapes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pytest_mlx.judge.memory import FigureChange
from pytest_mlx.judge.reasons import Reason, regressions
from pytest_mlx.report import formatting, line_text, verdict_text, work_text
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Result, Run, parse_time

_LESS = "with less work"
_VERDICTS = ("inconclusive", "faster", "less work", "new", "same")
_NAMED = 2


class Problem(NamedTuple):
    result: Result
    title: str
    message: str


def is_regression(result: Result) -> bool:
    return bool(regressions(result))


def work_changes(run: Run) -> list[tuple[Result, str]]:
    """Return what there is to say of counted work, where no problem's message says it."""
    return [
        (result, "; ".join([text, *map(line_text.describe_cause, result.causes[:1])]))
        for result in run.results
        if (text := work_text.describe_verdict(result))
        and {Reason.SLOWER, Reason.MORE_WORK}.isdisjoint(regressions(result))
    ]


def untimed_verdict(result: Result) -> str:
    """Return the one verdict that sums up the work and memory of a benchmark that was only counted."""
    if found := regressions(result):
        return "more work" if Reason.MORE_WORK in found else "larger memory"
    if result.work_verdict is None:
        return "inconclusive" if result.memory_verdict else ""
    return "less work" if result.work_verdict == "less" else result.work_verdict


def problems(run: Run) -> list[Problem]:
    """Regressions, the worst first, and then the other failures."""
    found = [one for one in run.results if is_regression(one) or one.outcome == "failed"]
    found.sort(key=lambda one: (not is_regression(one), -one.change.estimate if one.change else 0))
    return [Problem(one, _title(one), one.failure or _explanation(one)) for one in found]


def headline(run: Run) -> str:
    """Like "1 regression, 2 new, 9 same"."""
    counts = dict.fromkeys(
        ("regression", "failed", "inconclusive", "faster", _LESS, "new", "same", "measured"), 0
    )
    for result in run.results:
        counts[_category(result)] += 1
    parts = [f"{n} {word}{'s' * (word == 'regression' and n > 1)}" for word, n in counts.items() if n]
    return ", ".join(parts) or "No benchmark was timed"


def best_bandwidth(run: Run) -> Result | None:
    """The fastest built-in kernel, leaving out a rate that failed for being impossible."""
    kernels = [one for one in run.results if one.kind == "bandwidth" and one.bandwidth_gbs]
    return max(filter(is_credible, kernels), key=lambda one: one.bandwidth_gbs or 0, default=None)


def is_credible(result: Result) -> bool:
    """A gate that fails slow work leaves a true figure; a wrong output or a rate above peak does not."""
    if result.outcome == "passed":
        return True
    gated = is_regression(result) or result.failure is not None
    return gated and (result.efficiency or 0) <= IMPOSSIBLE_SHARE


def label(result: Result) -> str:
    """The id on one line; a built-in benchmark's without its file."""
    text = result.id.rpartition("::")[2] if result.kind else result.id
    return formatting.with_precision(formatting.one_line(text), result)


def short_label(result: Result) -> str:
    """Like "softmax 256 float16", for a chart: the test's name, and its parameters by value."""
    name = re.sub(r"^(\w+::)?test_", "", (result.test or result.id).split("::", 1)[-1])
    return formatting.one_line(result.name or " ".join([name, *result.parameters.values()]))


def table(results: Sequence[Result]) -> dict[str, list[str]]:
    """The cells under each heading, leaving out a column that would be empty."""
    rows = [_cells(result) for result in results]
    columns = {heading: [row[heading] for row in rows] for heading in (rows[0] if rows else ())}
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def judgement(run: Run) -> str | None:
    """How the bandwidth was judged, as a sentence."""
    return run.judging and run.judging[0].upper() + run.judging[1:].removesuffix(".") + "."


def moment(run: Run) -> str | None:
    if not run.time:
        return None
    time = parse_time(run.time)
    return f"{time:%Y-%m-%d %H:%M} {time.tzname()}"


def provenance(run: Run) -> list[str]:
    """When, at which commit and with which versions."""
    commit = run.commit and f"commit {run.commit[:10]}" + (" (modified)" if run.dirty else "")
    versions = (f"{name} {version}" for name, version in run.versions.items())
    return list(filter(None, (moment(run), commit, run.branch and f"branch {run.branch}", *versions)))


def cautions(run: Run) -> list[str]:
    """What a reader must know before trusting the figures."""
    notes = {
        "The machine is simulated: times are those of the real one.": run.hardware.simulated,
        "The chip's bin is uncertain: shares of peak are of the highest.": run.hardware.bandwidth_uncertain,
        "The machine ran on battery.": run.hardware.power_source == "battery",
        "Low-power mode was on.": run.hardware.low_power_mode,
        "The run was cut off, so results are missing.": not run.complete,
    }
    advice = untimed(run), rate_changes(run), sensitivity(run), cached(run)
    return [note for note, applies in notes.items() if applies] + list(filter(None, advice))


def untimed(run: Run) -> str | None:
    """Say what a run that only counted has left unchecked."""
    if not run.results or any(result.seconds is not None for result in run.results):
        return None
    return (
        "Only work and memory were judged. Nothing was timed, so no time, rate or min_efficiency was checked."
    )


def rate_changes(run: Run) -> str | None:
    shown = any(result.rate_of and result.change for result in run.results)
    return "The change beside a rate is in the time per item, so a plus is slower." if shown else None


def cached(run: Run) -> str | None:
    """Point out the user's benchmarks that move data faster than memory can."""
    fast = [
        one
        for one in run.results
        if one.kind is None
        and "cold" not in one.workload
        and (limit := one.peak_bandwidth_gbs or one.ceiling_bandwidth_gbs)
        and (one.bandwidth_gbs or 0) > IMPOSSIBLE_SHARE * limit
    ]
    if not fast:
        return None
    return (
        f"Faster than memory can deliver, so the data probably stays in a cache: {some_of(fast)}. "
        "The option cold=True times reads from memory."
    )


def some_of(results: Sequence[Result]) -> str:
    """Like "test_a, test_b and 3 more"."""
    names = [formatting.one_line(one.id.split("::", 1)[-1]) for one in results[:_NAMED]]
    return ", ".join(names) + f" and {len(results) - _NAMED} more" * (len(results) > _NAMED)


def sensitivity(run: Run) -> str | None:
    """Say what the history, or a paired run, was too noisy to show."""
    by_history = (one.change for one in run.results if one.change and not one.against)
    inconclusive = [
        one.change for one in run.results if one.change and one.against and one.verdict == "inconclusive"
    ]
    notes = verdict_text.describe_sensitivity(by_history), verdict_text.describe_inconclusive(inconclusive)
    return " ".join(filter(None, notes)) or None


def base(run: Run) -> str | None:
    """Name the other side, if this is a paired run."""
    timed = untimed(run) is None
    text = next((verdict_text.describe_base(one.against, timed) for one in run.results if one.against), None)
    if borrowed := [one for one in run.results if one.against and one.against.borrowed and not one.rate_of]:
        return f"{text} It lacks {some_of(borrowed)}, so the change's benchmark ran on the base's code."
    return text


def differences(run: Run) -> list[str]:
    """Return the versions and conditions that differ from those of any result's baseline."""
    changes = [one.change for one in run.results if one.change]
    return list(dict.fromkeys(text for one in changes for text in (*one.versions, *one.conditions)))


def _cells(result: Result) -> dict[str, str]:
    counts = work_text.work_columns(result.work if result.seconds is None else None)
    memory = formatting.memory_figures(result)
    return {
        "Time": formatting.time_per_call(result),
        "Rate": formatting.rate(result),
        "Of peak": "" if result.efficiency is None else formatting.percent(result.efficiency),
        "Time change": verdict_text.describe_interval(result.change) if result.change else "",
        "Speedup": f"{formatting.significant(result.speedup)}x" if result.speedup else "",
        **{heading[0].upper() + heading[1:]: cell for heading, cell in counts.items()},
        "Work change": work_change(result),
        **{
            f"{name.capitalize()} memory": formatting.size(held) if held else ""
            for name, held in memory.items()
        },
        "Verdict": _verdict(result),
    }


def work_change(result: Result) -> str:
    """Return the change in estimated cost of a benchmark that has no change in time to show."""
    if result.seconds is not None or result.work_change is None:
        return ""
    return formatting.signed_percent(result.work_change)


def memory_change(result: Result) -> str | None:
    if result.memory_reason or result.memory_verdict not in ("larger", "smaller"):
        return result.memory_reason
    # Earlier releases judged only the peak, and stored no reason.
    peaks = result.peak_memory_bytes or 0, result.baseline_memory_bytes or 0
    return verdict_text.describe_figure(FigureChange("peak", result.memory_verdict or "", *peaks))


def _category(result: Result) -> str:
    if is_regression(result):
        return "regression"
    if result.outcome == "failed":
        return "failed"
    verdict = result.verdict or (untimed_verdict(result) if result.seconds is None else "")
    return {"less work": _LESS}.get(verdict, verdict) if verdict in _VERDICTS else "measured"


def _verdict(result: Result) -> str:
    memory = {"larger": "larger memory", "smaller": "smaller memory"}.get(result.memory_verdict or "")
    outcome = None if result.outcome == "passed" else result.outcome
    work = {"more": "more work", "less": "less work"}.get(result.work_verdict or "")
    main = untimed_verdict(result) if result.seconds is None else result.verdict
    return ", ".join(dict.fromkeys(filter(None, (main, work, memory, outcome))))


def _title(result: Result) -> str:
    found = regressions(result)
    if Reason.SLOWER in found:
        title = f"Slower ({formatting.signed_percent(result.change.estimate)})" if result.change else "Slower"
    elif Reason.MORE_WORK in found:
        title = f"More work ({formatting.signed_percent(result.work_change or 0)})"
    else:
        title = "Larger memory" if Reason.MORE_MEMORY in found else "Failed"
    return title + (", expected to fail" if result.outcome == "xfailed" else "")


def _explanation(result: Result) -> str:
    parts = []
    if result.verdict == "slower" and (change := result.change):
        times = verdict_text.describe_times(change, result)
        parts += [f"{times}, {verdict_text.describe_interval(change)}", *change.versions, *change.conditions]
    parts += filter(None, [memory_change(result), work_text.describe_verdict(result)])
    summary = "; ".join(parts) or result.reason or "see the test's own output"
    return "\n".join([summary, *line_text.describe_causes(result.causes)])
