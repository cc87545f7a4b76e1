"""The summary at the end of a run: one line a benchmark, and its details under -v."""

from __future__ import annotations  # pytest 8.1 does not export TerminalReporter

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import pytest

from pytest_mlx.machine.description import describe
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report import findings, line_text, profile_text, work_text
from pytest_mlx.report.formatting import (
    binding_limit,
    duration,
    memory_figures,
    one_line,
    percent,
    rate,
    rates,
    size,
    time_per_call,
    with_precision,
)
from pytest_mlx.report.sweeps import split_sweeps
from pytest_mlx.report.text_table import Columns, lay_out
from pytest_mlx.results.records import Result, Run

Lines = Iterator[tuple[str, str | None]]  # each with its colour
_PROFILE_ROWS = 5
_WIDTH = 80  # of prose
_TITLES = {
    "bandwidth": "bandwidth",
    "sweep": "add, by array size",
    "dispatch": "dispatch",
    "matmul": "matmul",
    "quantized": "quantized matvec",
    "operator": "operators",
}
_COLOURS = {"faster": "green", "inconclusive": "yellow", "slower": "red"}


def write_summary(
    reporter: pytest.TerminalReporter, run: Run, notes: Sequence[str], errors: Sequence[str]
) -> None:
    reporter.ensure_newline()
    reporter.section("mlx")
    width, verbose = reporter.config.get_terminal_writer().fullwidth, reporter.verbosity > 0
    for line, colour in summary_lines(run, width, verbose) if run.results else ():
        reporter.write_line(line, **({colour: True} if colour else {}))
    changed = "; ".join(findings.differences(run))
    for text in (
        findings.base(run),
        changed and f"changed since the baseline: {changed}",
        work_text.describe_estimates(run, every_rate=verbose),
        findings.untimed(run),
        findings.rate_changes(run),
        findings.cached(run),
        findings.sensitivity(run),
        run.judging,
    ):
        for line in _wrapped(one_line(text or "")):
            reporter.write_line(line)
    if run.vanished:
        reporter.write_line("vanished (no longer in the project):", yellow=True)
        for result_id in run.vanished:
            reporter.write_line(f"  {one_line(result_id)}")
    for note in notes:
        for line in _wrapped(one_line(note)):
            reporter.write_line(line, yellow=note.startswith("warning"))
    for error in errors:
        reporter.write_line(f"ERROR: {one_line(error)}", red=True)


def summary_lines(run: Run, width: int, verbose: bool) -> Lines:
    devices = " and ".join(sorted({result.device or "?" for result in run.results}))
    yield from ((line, None) for line in _wrapped(f"{describe(run.hardware)}; run on the {devices.upper()}"))
    room = None if verbose else width
    if suite := [one for kind in _TITLES for one in run.results if one.kind == kind]:
        heading, *rows = _table(suite, {"": _names(suite)}, _time_and_rate(suite), None)
        yield heading, None
        for index, (result, row) in enumerate(zip(suite, rows, strict=True)):
            if not index or result.kind != suite[index - 1].kind:
                arrays = f", {size(result.array_bytes or 0)} arrays" * (result.kind == "bandwidth")
                yield _TITLES[result.kind or ""] + arrays, "bold"
            yield from _rows([result], [row], verbose)
    alone, sweeps = split_sweeps(run.results)
    tables = [("your benchmarks", alone, {"": _names(alone)}, _time_and_rate(alone))] if alone else []
    for sweep in sweeps:
        tables.append((sweep.title, sweep.results, sweep.parameters(), sweep.figures("median", "ratio")))
    for title, results, names, figures in tables:
        heading, *rows = _table(results, names, figures, room)
        yield from ((title, "bold"), (heading, None))
        yield from _rows(results, rows, verbose)
    if not verbose:
        yield from ((line, None) for note in _shared_notes(run) for line in _wrapped(note))
    for result in run.results:
        if result.profile:
            yield f"profile of {one_line(result.id)}", "bold"
            yield from ((line, None) for line in _profile_lines(result, result.profile, width, verbose))


def _profile_lines(result: Result, profile: Profile, width: int, verbose: bool) -> Iterator[str]:
    yield from _wrapped(" ".join(profile_text.describe_profile(profile)), indent="  ")
    for table in profile_text.profile_tables(result, profile_text.ROWS if verbose else _PROFILE_ROWS):
        yield f"  {table.title}"
        for row in lay_out({}, table.figures, table.texts, None):
            yield f"  {row}" if verbose or len(row) + 2 <= width else f"  {row[: width - 5]}..."


def _names(results: Sequence[Result]) -> list[str]:
    """Each id without its file, unless another file has a test of that name."""
    short = [result.id.partition("::")[2] for result in results]
    uses = Counter(short)
    return [
        with_precision(one_line(result.name or (name if name and uses[name] == 1 else result.id)), result)
        for result, name in zip(results, short, strict=True)
    ]


def _time_and_rate(results: Sequence[Result]) -> Columns:
    return {"median": list(map(time_per_call, results)), "rate": list(map(rate, results))}


def _table(results: Sequence[Result], names: Columns, figures: Columns, width: int | None) -> list[str]:
    shares = ["" if one.efficiency is None else percent(one.efficiency) for one in results]
    remarks = {
        "verdict": list(map(_verdict, results)),
        "change (interval)": list(map(_change, results)),
        "change": list(map(findings.work_change, results)),
    }
    return lay_out(names, figures | {"peak": shares} | _counts(results), remarks, width)


def _counts(results: Sequence[Result]) -> Columns:
    """Return the columns that stand in for the times of benchmarks that were only counted."""
    if any(result.seconds is not None for result in results):
        return {}
    rows = [
        work_text.work_columns(result.work) | {"peak memory": size(result.peak_memory_bytes or 0)}
        for result in results
    ]
    return {heading: [row[heading] for row in rows] for heading in rows[0]}


def _rows(results: Sequence[Result], rows: Sequence[str], verbose: bool) -> Lines:
    for result, row in zip(results, rows, strict=True):
        yield row, "red" if result.outcome == "failed" else _COLOURS.get(result.verdict or "")
        if verbose:
            details = "; ".join(_details(result))
            details = "; ".join(
                filter(None, [details, *(note for note in _notes(result) if note not in details)])
            )
            yield from ((line, None) for line in _wrapped(details, indent="    "))


def _verdict(result: Result) -> str:
    if result.seconds is None and (result.outcome == "passed" or findings.is_regression(result)):
        return findings.untimed_verdict(result)
    failed_otherwise = result.outcome != "passed" and result.verdict != "slower"
    return result.outcome.upper() if failed_otherwise else result.verdict or ""


def _change(result: Result) -> str:
    change = result.change
    return f"{change.estimate:+.0%} ({change.low:+.0%}, {change.high:+.0%})" if change else ""


def _shared_notes(run: Run) -> list[str]:
    """Each note once, with the benchmarks that it is about, unless a failure's message has said the same."""
    about: dict[str, list[Result]] = {}
    for result in run.results:
        unexplained = result.work_reason and result.work_reason not in (result.failure or "")
        for note in _notes(result) if unexplained or not result.failure else ():
            about.setdefault(note, []).append(result)
    return [f"{findings.some_of(results)}: {note}" for note, results in about.items()]


def _notes(result: Result) -> Iterator[str]:
    """What is news even without -v."""
    if result.speedup and result.speedup_low and result.speedup_high:
        yield f"speedup {result.speedup:.2f}x ({result.speedup_low:.2f} to {result.speedup_high:.2f})"
    notes = findings.memory_change(result), work_text.describe_verdict(result), result.reason
    yield from map(one_line, filter(None, notes))
    yield from map(line_text.describe_cause, result.causes[:1])
    if result.work and not result.work_reason and result.kind is None:
        yield from map(one_line, filter(None, [work_text.describe_unknown(result.work)]))


def _details(result: Result) -> Iterator[str]:
    if result.kind == "operator":
        yield from map(str, rates(result)[1:])
        yield from _roofline(result)
    if result.kind is None:
        yield from map(str, rates(result)[1:])
        if result.spread is not None:
            yield f"spread {percent(result.spread)}"
        yield from _roofline(result)
        memory = memory_figures(result).items()
        yield from (f"{name} memory {size(held)}" for name, held in memory if held is not None)
        if result.work:
            yield one_line(work_text.describe_work(result.work))
        if result.leak_bytes_per_call:
            yield f"leaks {size(result.leak_bytes_per_call)} a call"
        if result.first_call_seconds and result.warmup_seconds:
            yield f"first call {duration(result.first_call_seconds)}"
            yield f"warm-up {duration(result.warmup_seconds)}"
        if result.seconds and result.dispatch_seconds and result.dispatch_seconds > result.seconds / 20:
            yield f"dispatch alone takes {duration(result.dispatch_seconds)}"


def _roofline(result: Result) -> Iterator[str]:
    if limit := binding_limit(result):
        yield f"{limit}-bound"
    if result.ceiling_efficiency is not None:
        precision = " (TF32)" if result.tf32 and result.bound == "compute" else ""
        yield f"{percent(result.ceiling_efficiency)} of the measured ceiling{precision}"


def _wrapped(text: str, indent: str = "") -> list[str]:
    """A path or an id stays whole, so that it can be copied."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
