"""A pull request's one comment, for all runners. A fork may have written the results, so all is escaped."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.counting.work import FIGURES
from pytest_mlx.machine.description import describe
from pytest_mlx.report import findings, formatting, line_text, verdict_text
from pytest_mlx.report.markdown_text import code, code_cell, escape, prose
from pytest_mlx.results.records import Cause, Result, Run

MAX_CHARACTERS = 65_000  # GitHub takes 65,536, and the action adds a marker
_MAX_TEXT = 500  # of one name or cause, so that none crowds out the others
_MAX_NOTES = 10
_GROUPS = ("changed", "inconclusive", "same")
_ACCEPT = "`pytest-mlx accept BENCHMARK --reason=WHY`"


class Runner(NamedTuple):
    name: str
    status: str  # pytest's exit status; else "skipped", "stopped" before its end, or "unreadable"
    run: Run | None


def render_comment(runners: Sequence[Runner], commit: str, link: str) -> str:
    """Return the comment. To fit the size limit it drops rows, the unchanged ones first."""
    results = [result for runner in runners if runner.run for result in runner.run.results]
    ranked = [id(result) for result in sorted(results, key=_rank)]

    def render(count: int) -> str:
        body = "\n".join(_body(runners, set(ranked[:count])))
        cut = f"{len(ranked) - count:,} more results do not fit here. " if count < len(ranked) else ""
        return f"{body}\n{cut}Commit {code(commit[:10])}; [logs and the HTML report]({link}).\n"

    if len(whole := render(len(ranked))) <= MAX_CHARACTERS:
        return whole
    fitting = bisect.bisect_right(range(len(ranked)), MAX_CHARACTERS, key=lambda count: len(render(count)))
    return render(max(0, fitting - 1))


def _body(runners: Sequence[Runner], shown: set[int]) -> Iterator[str]:
    runs = [runner.run for runner in runners if runner.run]
    faults = [f"{code(_clip(runner.name))}: {fault}" for runner in runners if (fault := _fault(runner))]
    yield from (f"## MLX benchmarks: {_headline(runners, runs, len(faults))}", "")
    if faults:
        yield from (*(f"- {fault}" for fault in faults[:_MAX_NOTES]), "")
    for run in runs:
        if results := sorted((result for result in run.results if id(result) in shown), key=_rank):
            yield from _section(run, results)


def _headline(runners: Sequence[Runner], runs: list[Run], faults: int) -> str:
    if runners and all(runner.status == "skipped" for runner in runners):
        return "not run, because no changed file affects them"
    parts = [f"{faults} runner{'s' * (faults != 1)} failed"] if faults else []
    if results := tuple(result for run in runs for result in run.results):
        where = f" on {len(runs)} runners" if len(runs) > 1 else ""
        parts.append(findings.headline(replace(runs[0], results=results)) + where)
    return "; ".join(parts) or "no runner gave a result"


def _fault(runner: Runner) -> str | None:
    """Say why a runner failed, unless one of its results does."""
    if runner.status in ("0", "skipped"):
        return None
    if runner.status == "unreadable":
        return "its result file cannot be read."
    if not runner.status.isdigit():
        return "it stopped before pytest had finished; see its log."
    if (
        runner.status == "1"
        and runner.run
        and any(result.outcome == "failed" for result in runner.run.results)
    ):
        return None
    return f"pytest ended with exit status {runner.status[:3]}, so results may be missing; see its log."


def _section(run: Run, results: list[Result]) -> Iterator[str]:
    yield from (f"### {escape(_clip(describe(run.hardware)))}", "")
    notes = [findings.base(run), *findings.cautions(run)]
    if differences := findings.differences(run):
        notes.append(f"Changed since the baseline: {', '.join(differences)}.")
    if any(notes):
        yield from (" ".join(escape(_clip(note)) for note in notes[:_MAX_NOTES] if note), "")
    yield from _explained([result for result in results if _group(result) == "changed"])
    if any(findings.is_regression(result) and result.outcome == "failed" for result in results):
        yield from (f"If a regression is intended, run {_ACCEPT} and commit the file that it writes.", "")
    if run.vanished:
        names = ", ".join(code(_clip(name)) for name in run.vanished[:_MAX_NOTES])
        more = f" and {len(run.vanished) - _MAX_NOTES} more" if len(run.vanished) > _MAX_NOTES else ""
        yield from (f"No longer in the project: {names}{more}.", "")
    for group in _GROUPS[1:]:
        if folded := [result for result in results if _group(result) == group]:
            yield from (f"<details><summary>{len(folded)} {group}</summary>", "")
            yield from (*_explained(folded), "</details>", "")


def _explained(results: list[Result]) -> Iterator[str]:
    yield from _table(results)
    if causes := [(result, cause) for result in results if (cause := _cause(result))]:
        yield from (*(f"- {code(_name(result))}<br>{cause}" for result, cause in causes), "")


def _group(result: Result) -> str:
    main = result.verdict if result.seconds else findings.untimed_verdict(result) or None
    verdicts = {main, result.work_verdict, result.memory_verdict} - {"same", None}
    if result.outcome == "failed" or verdicts - {"inconclusive"}:
        return "changed"
    return "inconclusive" if verdicts else "same"


def _rank(result: Result) -> tuple[bool, bool, int, float]:
    """Order by what a reviewer needs: regressions, failures, other changes, and the largest of each first."""
    size = abs(result.change.estimate if result.change else result.work_change or 0)
    group = _GROUPS.index(_group(result))
    return not findings.is_regression(result), result.outcome != "failed", group, -size


def _table(results: list[Result]) -> Iterator[str]:
    if not results:
        return
    rows = [_cells(result) for result in results]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    yield f"| {' | '.join(headings)} |"
    yield "|" + "".join("--:|" if heading in ("Base", "Now") else ":--|" for heading in headings)
    yield from (f"| {' | '.join(row[heading] for heading in headings)} |" for row in rows)
    yield ""


def _cells(result: Result) -> dict[str, str]:
    change = result.change
    cells = {
        "Verdict": "".join(findings.table([result]).get("Verdict", ())),
        "Base": formatting.time_or_rate(result, change.baseline_seconds if change else None),
        "Now": formatting.time_or_rate(result, (change and change.seconds) or result.seconds),
        "Time change (interval)": verdict_text.describe_interval(change) if change else "",
        "Work": _work(result),
        "Memory": _memory(result),
    }
    texts = {heading: escape(_clip(text)) for heading, text in cells.items()}
    if texts["Verdict"] and (findings.is_regression(result) or result.outcome == "failed"):
        texts["Verdict"] = f"**{texts['Verdict']}**"
    return {"Benchmark": code_cell(_name(result)), **texts}


def _work(result: Result) -> str:
    if not result.work_verdict:
        return "unknown" if result.work else ""
    changed = result.work_verdict in ("more", "less")
    amount = f", {formatting.signed_percent(result.work_change or 0)}" if changed else ""
    partly = " (partly counted)" if 0 < len(result.work_compared) < len(FIGURES) else ""
    return result.work_verdict + amount + partly


def _memory(result: Result) -> str:
    judged = {name: held for name, held in formatting.memory_figures(result).items() if name != "cache"}
    figures = ", ".join(f"{name} {formatting.size(held)}" for name, held in judged.items() if held)
    return ": ".join(filter(None, (result.memory_verdict, figures)))


def _cause(result: Result) -> str:
    """Return the lines responsible, and then the reasons for the verdicts."""
    reasons = [result.reason, result.work_reason, findings.memory_change(result)]
    if result.failure and not findings.is_regression(result):
        reasons.append(result.failure)
    places: dict[str, list[Cause]] = {}
    for cause in result.causes[:_MAX_NOTES]:
        places.setdefault(line_text.where(cause), []).append(cause)
    lines = (_line(place, causes) for place, causes in places.items())
    return "<br>".join([*lines, *(prose(_clip(reason)) for reason in reasons if reason)])


def _line(place: str, causes: list[Cause]) -> str:
    function, source = causes[0].function, causes[0].source
    amounts = "; ".join(cause.amount + (f" ({cause.detail})" if cause.detail else "") for cause in causes)
    within = f", in {code(_clip(function))}" if function else ""
    return f"**{code(_clip(place))}**{within}: {escape(_clip(amounts))}" + (
        f"<br>{code(_clip(source))}" if source else ""
    )


def _name(result: Result) -> str:
    return _clip(findings.label(result))


def _clip(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"
