"""The Markdown report, in GitHub's dialect."""

from collections.abc import Iterator, Sequence

from pytest_mlx.machine.description import describe
from pytest_mlx.report import findings, work_text
from pytest_mlx.report.formatting import percent, rate
from pytest_mlx.report.markdown_text import code, code_cell, escape, prose
from pytest_mlx.report.sweeps import split_sweeps
from pytest_mlx.results.records import Result, Run

_CUT = "\n_The rest is left out, to fit the size limit._\n"


def render_markdown(runs: Sequence[Run], max_bytes: int | None = None) -> str:
    """A section for each run. To fit max_bytes, each loses its end, where the least news is."""
    if max_bytes is None:
        return "".join(f"{line}\n" for run in runs for line in _section(run))
    return "".join(_within(_section(run), max_bytes // len(runs)) for run in runs)


def _within(lines: Iterator[str], max_bytes: int) -> str:
    kept: list[str] = []
    room = max_bytes - len(_CUT)
    for line in lines:
        room -= len(line.encode(errors="backslashreplace")) + 1
        if room < 0:
            return "".join(kept) + _CUT if kept else ""
        kept.append(f"{line}\n")
    return "".join(kept)


def _section(run: Run) -> Iterator[str]:
    yield from (f"## MLX on {escape(describe(run.hardware))}", "")
    yield from (f"**{findings.headline(run)}.**", "")
    if base := findings.base(run):
        yield from (escape(base), "")
    for caution in findings.cautions(run):
        yield from (f"> {escape(caution)}", "")
    if problems := findings.problems(run):
        yield from ("### Regressions and failures", "")
        for problem in problems:
            yield f"- **{problem.title}**: {code(problem.result.id)}<br>{prose(problem.message)}"
        yield ""
    if differences := findings.differences(run):
        yield from (f"Changed since the baseline: {', '.join(map(code, differences))}.", "")
    if judgement := findings.judgement(run):
        yield from (escape(judgement), "")
    elif best := findings.best_bandwidth(run):
        share = "" if best.efficiency is None else f", {percent(best.efficiency)} of peak"
        yield from (f"Best bandwidth: **{rate(best)}**{share}.", "")
    alone, sweeps = split_sweeps(run.results)
    yield from _results("Your benchmarks", alone)
    for sweep in sweeps:
        yield from _table(code(sweep.title), sweep.parameters(), sweep.table())
    if estimated := work_text.describe_estimates(run):
        yield from (escape(estimated), "")
    changes = [f"{code(one.id)}: {escape(text)}" for one, text in findings.work_changes(run)]
    yield from _list("Notes on work", changes)
    yield from _results("Built-in suite", [one for one in run.results if one.kind is not None])
    unsure = [one for one in run.results if one.verdict == "inconclusive" and one.reason]
    yield from _list("Inconclusive", [f"{code(one.id)}: {escape(one.reason or '')}" for one in unsure])
    noted = [one for one in run.results if one.against and one.reason and not (one in unsure or one.failure)]
    yield from _list("Notes", [f"{code(one.id)}: {escape(one.reason or '')}" for one in noted])
    yield from _list("No longer in the project", list(map(code, run.vanished)))
    if (log := run.requirements).ran or log.skipped:
        yield from (f"Tests with hardware markers: {len(log.ran)} ran, {len(log.skipped)} skipped.", "")
    if provenance := findings.provenance(run):
        yield from (", ".join(map(code, provenance)), "")


def _results(title: str, results: list[Result]) -> Iterator[str]:
    if results:
        yield from _table(title, {"Benchmark": list(map(findings.label, results))}, findings.table(results))


def _table(title: str, names: dict[str, list[str]], figures: dict[str, list[str]]) -> Iterator[str]:
    yield from (f"### {title}", "")
    yield f"| {' | '.join(map(escape, [*names, *figures]))} |"
    yield "|" + ":--|" * len(names) + "".join(":--|" if one == "Verdict" else "--:|" for one in figures)
    columns = [[cell and code_cell(cell) for cell in cells] for cells in names.values()]
    for row in zip(*columns, *(map(escape, cells) for cells in figures.values()), strict=True):
        yield f"| {' | '.join(row)} |"
    yield ""


def _list(title: str, entries: list[str]) -> Iterator[str]:
    if entries:
        yield from (f"### {title}", "", *(f"- {entry}" for entry in entries), "")
