"""The Markdown report and a pull request's comment. A fork may have written the results: all is escaped."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pytest_mlx.machine import describe
from pytest_mlx.report import summary, wording
from pytest_mlx.report.formatting import counted, name_of, one_line
from pytest_mlx.report.sweeps import split_sweeps
from pytest_mlx.results.records import Cause, Result, Run

MAX_COMMENT_BYTES = 65_000  # GitHub takes 65,536 characters, and the action adds a marker
_MAX_TEXT = 500  # of one name or sentence, so that none crowds out the others
_MAX_FAULTS = 10
_CUT = "\n_The rest is left out, to fit the size limit._\n\n"
_FOLD, _UNFOLD = "<details>", "</details>"
_SYNTAX = re.compile(r"[\\`*_\[\]|~$]|:(?=//)|(?<=www)\.")
# GitHub finds mentions and issue numbers after it has read the Markdown, so no escape hides them.
_REFERENCE = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)")
_ZERO_WIDTH_SPACE = "\u200b"


class Runner(NamedTuple):
    name: str
    status: str  # pytest's exit status; else "skipped", "stopped" before its end, or "unreadable"
    run: Run | None


def render_markdown(runs: Sequence[Run], max_bytes: int | None = None) -> str:
    """Return a section for each run."""
    return _fitted([list(_section(run, "## MLX on", _every_table)) for run in runs], max_bytes)


def render_comment(runners: Sequence[Runner], commit: str, link: str) -> str:
    """Return one comment for all runners: the report, with the benchmarks that have no news folded away."""
    runs = [runner.run for runner in runners if runner.run]
    faults = [f"- {code(runner.name)}: {fault}" for runner in runners if (fault := _fault(runner))]
    parts = [f"{counted(len(faults), 'runner')} failed"] if faults else []
    if any(run.results or run.vanished or run.findings for run in runs):
        parts.append(escape(summary.headline(runs)) + (f" on {len(runs)} runners" if len(runs) > 1 else ""))
    if runners and all(runner.status == "skipped" for runner in runners):
        parts = ["not run, because no changed file affects them"]
    title = f"## MLX benchmarks: {'; '.join(parts) or 'no runner gave a result'}"
    head = "\n".join([title, "", *faults[:_MAX_FAULTS], "", ""])
    foot = f"Commit {code(commit[:10])}; [logs and the HTML report]({link}).\n"
    runs.sort(key=lambda run: min(map(summary.rank, run.results), default=(0, 0)))
    sections = [list(_section(run, "###", _folded_tables)) for run in runs]
    return head + _fitted(sections, MAX_COMMENT_BYTES - len((head + foot).encode())) + foot


def escape(text: str) -> str:
    return _escape_syntax(_REFERENCE.sub(_ZERO_WIDTH_SPACE, _clipped(text)))


def code(text: str) -> str:
    """Return it as code, of which GitHub makes no link, mention or emoji."""
    line = _clipped(text)
    return f"`{line}`" if re.fullmatch(r"[^`<>&\\]+", line) else f"<code>{_escape_syntax(line)}</code>"


def _clipped(text: str) -> str:
    return one_line(text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…")


def _escape_syntax(line: str) -> str:
    return _SYNTAX.sub(lambda found: f"&#{ord(found[0])};", html.escape(line, quote=False))


def _fault(runner: Runner) -> str | None:
    """Say why a runner failed, unless one of its results does."""
    results = runner.run.results if runner.run else ()
    if runner.status in ("0", "skipped"):
        return None
    if runner.status == "unreadable":
        return "its result file cannot be read."
    if not runner.status.isdigit():
        return "it failed or ran out of time, so results may be missing; see its log."
    if runner.status == "1" and any(result.outcome == "failed" for result in results):
        return None
    return f"pytest ended with exit status {runner.status[:3]}, so results may be missing; see its log."


def _fitted(sections: list[list[str]], max_bytes: int | None) -> str:
    """Join the sections. Each that exceeds its share of the limit loses its end, where the least news is."""
    texts = ["".join(f"{line}\n" for line in lines) for lines in sections]
    if max_bytes is None or len("".join(texts).encode()) <= max_bytes:
        return "".join(texts)
    for position, lines in enumerate(sections):
        share = max(max_bytes // 2, max_bytes - len("".join(texts[position + 1 :]).encode()))
        if len(texts[position].encode()) > share:
            texts[position] = _cut(lines, share)
        max_bytes -= len(texts[position].encode())
    return "".join(texts)


def _cut(lines: list[str], max_bytes: int) -> str:
    kept, room = "", max_bytes - len(_CUT) - len(_UNFOLD) - 2
    for line in lines:
        room -= len(line.encode()) + 1
        if room < 0:
            break
        kept += f"{line}\n"
    if kept.count(_FOLD) > kept.count(_UNFOLD):
        kept += f"\n{_UNFOLD}\n"
    return kept and kept + _CUT


def _section(run: Run, heading: str, tables: Callable[[Run], Iterator[str]]) -> Iterator[str]:
    found = summary.summarize(run)
    yield from (f"{heading} {escape(describe(run.hardware))}", "", f"**{escape(found.headline)}.**", "")
    yield from _entries(found.alerts)
    if any(result.is_regression and result.outcome == "failed" for result in run.results):
        yield (
            "If a regression is intended, run `pytest-mlx accept BENCHMARK --reason=WHY` "
            "and commit its file.\n"
        )
    yield from (f"{escape(note)}\n" for note in found.notes)
    yield from _entries(found.remarks)
    yield from tables(run)


def _entries(entries: list[summary.Entry]) -> Iterator[str]:
    for entry in entries:
        title = f"**{escape(entry.title)}**: " if entry.title else ""
        lines = (escape(line.strip()) if isinstance(line, str) else _cause(line) for line in entry.lines)
        yield "<br>".join([f"- {title}{code(entry.id)}", *lines])
    if entries:
        yield ""


def _cause(cause: Cause) -> str:
    within = f", in {code(cause.function)}" if cause.function else ""
    detail = f" ({cause.detail})" if cause.detail else ""
    source = f"<br>{code(cause.source)}" if cause.source else ""
    place = code(f"{cause.file or cause.path}:{cause.line}")
    return f"**{place}**{within}: {escape(cause.amount + detail)}{source}"


def _every_table(run: Run) -> Iterator[str]:
    yield from _entries(list(summary.advice(run)))
    alone, sweeps = split_sweeps(run.results)
    if alone:
        yield from ("### Your benchmarks", "", *_results(alone))
    for sweep in sweeps:
        yield from (f"### {code(sweep.title)}", "", *_table(sweep.parameters(), sweep.table()))
    if suite := [result for result in run.results if result.kind]:
        yield from ("### Built-in suite", "", *_results(suite))
    log = run.requirements
    if log.ran or log.skipped:
        yield f"Tests with hardware markers: {len(log.ran)} ran, {len(log.skipped)} skipped.\n"
    yield from (", ".join(map(code, summary.provenance(run))), "")


def _folded_tables(run: Run) -> Iterator[str]:
    yield from _entries(list(summary.advice(run, only_introduced=True)))
    groups: dict[str, list[Result]] = {"": [], "inconclusive": [], "same": []}
    for result in sorted(run.results, key=summary.rank):
        groups.get(", ".join(wording.verdicts(result)), groups[""]).append(result)
    for verdict, results in groups.items():
        if results and verdict:
            yield from (
                f"{_FOLD}<summary>{len(results)} {verdict}</summary>",
                "",
                *_results(results),
                _UNFOLD,
                "",
            )
        elif results:
            yield from _results(results)


def _results(results: list[Result]) -> Iterator[str]:
    return _table({"Benchmark": list(map(name_of, results))}, summary.table(results))


def _table(names: dict[str, list[str]], figures: dict[str, list[str]]) -> Iterator[str]:
    yield f"| {' | '.join(map(escape, [*names, *figures]))} |"
    yield "|" + ":--|" * len(names) + "".join(":--|" if one == "Verdict" else "--:|" for one in figures)
    columns = [[cell and code(cell).replace("|", r"\|") for cell in cells] for cells in names.values()]
    for row in zip(*columns, *(map(escape, cells) for cells in figures.values()), strict=True):
        yield f"| {' | '.join(row)} |"
    yield ""
