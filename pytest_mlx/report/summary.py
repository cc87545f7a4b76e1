"""What every report says about a run, in plain text that each format then escapes."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_mlx.counting.work import METAL
from pytest_mlx.machine import ESTIMATED
from pytest_mlx.report import formatting, wording
from pytest_mlx.report.estimate_text import describe_estimate
from pytest_mlx.report.formatting import counted, percent, signed_percent, some_of
from pytest_mlx.report.work_text import work_columns
from pytest_mlx.results.records import DIFFERENT, IMPOSSIBLE_SHARE, MEMORY, Finding, Result, Run

# The headline's parts, in its order. Most are a result's first verdict.
_COUNTED = {
    "regression": "regression",
    "failed": "failed",
    "changed output": "with a changed output",
    "faster, changed output": "faster with a changed output",
    "less work, changed output": "with less work and a changed output",
    "unknown": "not compared",
    "inconclusive": "inconclusive",
    "faster": "faster",
    "less work": "with less work",
    "new": "new",
    "same": "same",
    "": "measured",
}


class Entry(NamedTuple):
    """What there is to say of one benchmark."""

    id: str
    title: str
    lines: wording.Lines
    result: Result | None = None  # None if it did not run
    fails: bool = False


class Summary(NamedTuple):
    headline: str
    # What a reviewer must see first: regressions, other failures, then what was not compared or was weakened.
    alerts: list[Entry]
    remarks: list[Entry]  # on the other benchmarks
    notes: list[str]  # on the whole run


def summarize(run: Run) -> Summary:
    alerts, remarks = [], []
    for result in sorted(run.results, key=rank):
        lines = wording.explain(one for one in result.findings if one.metric not in wording.DIFFERENCES)
        fails = result.outcome == "failed" or any(finding.fails for finding in result.findings)
        if title := _title(result, fails):
            alerts.append(Entry(result.id, title, lines or ["see the test's own output"], result, fails))
        elif lines:
            remarks.append(Entry(result.id, "", lines, result))
    alerts += [Entry(one.name, one.status.capitalize(), [wording.describe(one)]) for one in _not_run(run)]
    return Summary(headline([run]), alerts, remarks, list(filter(None, _notes(run))))


def advice(run: Run, only_introduced: bool = False) -> Iterator[Entry]:
    """Yield each benchmark's three largest savings."""
    for result in run.results:
        lines: wording.Lines = [
            f"{one.line} (saves about {percent(one.saving)}): {one.message}"
            for one in result.advice
            if one.introduced or not only_introduced
        ]
        if lines:
            yield Entry(result.id, "Advice", lines[:3])


def headline(runs: Sequence[Run]) -> str:
    """Like "1 regression, 1 skipped, 2 new, 9 same"."""
    results = [result for run in runs for result in run.results]
    counts = Counter(map(_category, results))
    parts = [f"{counts[name]} {words}" for name, words in _COUNTED.items() if counts[name]]
    if counts["regression"] > 1:
        parts[0] += "s"
    weakened = Counter(finding.status for run in runs for finding in _not_run(run))
    weakened["with a weaker gate"] = sum(
        any(one.metric == "gate" for one in result.findings) for result in results
    )
    parts += [f"{count} {words}" for words, count in weakened.items() if count]
    return ", ".join(parts) or "No benchmark was timed"


def rank(result: Result) -> tuple[int, float]:
    """Order by what a reviewer needs: regressions, failures, the rest, and the largest of each first."""
    change = result.change.estimate if result.change else result.work_change
    return list(_COUNTED).index(_category(result)), -abs(change or 0)


def table(results: Sequence[Result]) -> dict[str, list[str]]:
    """Return the cells under each heading, leaving out a column that would be empty."""
    rows = list(map(cells, results))
    columns = {heading: [row[heading] for row in rows] for heading in (rows[0] if rows else ())}
    return {heading: column for heading, column in columns.items() if any(column)}


def cells(result: Result) -> dict[str, str]:
    memory = formatting.memory_figures(result)
    timed = next((finding for finding in result.findings if finding.interval), None)
    work_changed = result.seconds is None or result.work_verdict != "same"
    return {
        "Base": wording.time_or_rate(timed, timed.base) if timed and timed.base and result.against else "",
        "Time": formatting.time_per_call(result),
        "Rate": formatting.rate(result),
        "Of peak": "" if result.efficiency is None else percent(result.efficiency),
        "Time change": wording.describe_interval(result.change) if result.change else "",
        "Estimate": describe_estimate(result),
        "Speedup": f"{formatting.significant(result.speedup)}x" if result.speedup else "",
        **work_columns(result.work if result.seconds is None else None),
        "Work change": signed_percent(result.work_change)
        if work_changed and result.work_change is not None
        else "",
        **{
            f"{name.capitalize()} memory": formatting.size(memory[name] or 0) if memory[name] else ""
            for name in ("peak", "total", "retained")
        },
        "Verdict": ", ".join(wording.verdicts(result)),
    }


def best_bandwidth(run: Run) -> Result | None:
    """Return the fastest built-in kernel, leaving out a rate that failed for being impossible."""
    kernels = [one for one in run.results if one.kind == "bandwidth" and one.bandwidth_gbs]
    return max(filter(is_credible, kernels), key=lambda one: one.bandwidth_gbs or 0, default=None)


def is_credible(result: Result) -> bool:
    """A gate that fails slow work leaves a true figure; a wrong output or a rate above peak does not."""
    if result.outcome == "passed":
        return True
    is_gated = any(finding.fails for finding in result.findings) and not result.raised
    return is_gated and (result.efficiency or 0) <= IMPOSSIBLE_SHARE


def provenance(run: Run) -> list[str]:
    """Return when it ran, at which commit and with which versions."""
    commit = run.commit and f"commit {run.commit[:10]}" + (" (modified)" if run.dirty else "")
    versions = (f"{name} {version}" for name, version in run.versions.items())
    return list(
        filter(None, (formatting.moment(run), commit, run.branch and f"branch {run.branch}", *versions))
    )


def _not_run(run: Run) -> list[Finding]:
    dropped = (Finding("gate", "dropped", name=name) for name in run.vanished)
    return [*(finding for finding in run.findings if finding.metric == "gate"), *dropped]


def _category(result: Result) -> str:
    if result.is_regression:
        return "regression"
    if result.outcome == "failed":
        return "failed"
    words = [word for word in wording.verdicts(result) if word in _COUNTED]
    if "changed output" in words:
        gains = [word for word in words if word in ("faster", "less work")]
        return ", ".join([*gains[:1], "changed output"])
    return "unknown" if "unknown" in words else next(iter(words), "")


def _title(result: Result, fails: bool) -> str | None:
    expected = ", expected to fail" if result.outcome == "xfailed" else ""
    for finding in result.findings:
        if finding.is_regression and finding.status != "unknown":
            is_sized = finding.change is not None and finding.metric not in MEMORY
            amount = f" ({signed_percent(finding.change or 0)})" if is_sized else ""
            return wording.label(finding).capitalize() + amount + expected
    if result.output_verdict in DIFFERENT:
        return f"{result.output_verdict.capitalize()} output{expected}"
    if any(finding.status == "unknown" for finding in result.findings):
        return "Not compared" + expected
    if fails:
        return "Failed" + expected
    return "Weaker gate" if any(finding.metric == "gate" for finding in result.findings) else None


def _notes(run: Run) -> Iterator[str | None]:
    """Yield what a reader must know before trusting the figures."""
    results, hardware = run.results, run.hardware
    is_timed = any(result.seconds is not None for result in results)
    if against := next((result.against for result in results if result.against), None):
        commit = f"commit {against.commit[:12]}" if against.commit else "this tree"
        python = f" under {against.python}" if against.python else ""
        yield f"{'Measured in turns' if is_timed else 'Counted'} against {commit}{python}."
    if borrowed := [one.id for one in results if one.against and one.against.borrowed and not one.rate_of]:
        yield (
            f"For {some_of(borrowed)}, which the base lacks or has in another form, "
            "the change's benchmark ran on the base's code."
        )
    yield from (wording.describe(finding) for finding in run.findings if finding.metric != "gate")
    findings = [finding for result in results for finding in result.findings]
    if changed := dict.fromkeys(
        text for one in findings if one.metric in wording.DIFFERENCES for text in one.details
    ):
        yield f"Changed since the baseline: {'; '.join(changed)}."
    is_estimated = hardware.model == ESTIMATED
    conditions = {
        "The machine is simulated: times are those of the real one.": hardware.simulated and is_timed,
        "All figures are estimated from the graph. No output or min_efficiency was checked.": is_estimated,
        "The chip's bin is uncertain: shares of peak are of the highest.": hardware.bandwidth_uncertain,
        "The machine ran on battery.": hardware.power_source == "battery",
        "Low-power mode was on.": hardware.low_power_mode,
        "The run was cut off, so results are missing.": not run.complete,
        "Nothing was timed: no time, rate or min_efficiency was checked.": (
            not is_timed and any(result.work and not result.estimate for result in results)
        ),
        "Work and peak memory are those of Metal's graph, not of this CPU's.": any(
            result.work and result.work.weights == METAL for result in results
        ),
        "The change beside a rate is in the time per item, so a plus is slower.": any(
            result.rate_of and result.change for result in results
        ),
        "A rate marked ~ is estimated from the counted work.": any(
            rate.estimated for result in results for rate in formatting.rates(result)
        ),
    }
    yield from (note for note, applies in conditions.items() if applies)
    yield from (_too_noisy(results), _still_open(results), _cached(results))
    if run.judging:
        yield run.judging[0].upper() + run.judging[1:].removesuffix(".") + "."


def _too_noisy(results: Sequence[Result]) -> str | None:
    """Say how large a slowdown the history can show, if that is more than the tolerance."""
    least = []
    for result in results:
        change = result.change
        # A slowdown counts once the interval's lower end is above zero.
        if (
            change
            and not result.against
            and 0 < (1 + change.low) * (1 + change.tolerance) < 1 + change.estimate
        ):
            least.append((1 + change.estimate) / (1 + change.low) - 1)
    if not least:
        return None
    usual, most = percent(statistics.median(least)), percent(max(least))
    worst = "" if most == usual else f" ({most} at worst)"
    return (
        f"For {counted(len(least), 'benchmark')}, this history is too short or too noisy for the tolerance: "
        f"it can show a slowdown of {usual} or more{worst}. --mlx-against=REF sees smaller ones."
    )


def _still_open(results: Sequence[Result]) -> str | None:
    unsure = [one for one in results if _category(one) == "inconclusive"]  # as the headline counts them
    highs = [one.change.high for one in unsure if one.change and one.against]
    if not highs:
        return None
    most = f"up to {percent(max(0, *highs))}" if len(highs) == len(unsure) else "any size"
    return (
        f"{counted(len(unsure), 'benchmark')} stayed inconclusive: a slowdown of {most} is not ruled out. "
        "A higher --mlx-against-time narrows that."
    )


def _cached(results: Sequence[Result]) -> str | None:
    """Point out the user's benchmarks that move data faster than memory can."""
    fast = []
    for result in results:
        limit = result.peak_bandwidth_gbs or result.ceiling_bandwidth_gbs
        is_warm = result.kind is None and "cold" not in result.workload
        if is_warm and limit and (result.bandwidth_gbs or 0) > IMPOSSIBLE_SHARE * limit:
            fast.append(result.id)
    if not fast:
        return None
    return (
        f"Faster than memory can deliver, so the data probably stays in a cache: {some_of(fast)}. "
        "The option cold=True times reads from memory."
    )
