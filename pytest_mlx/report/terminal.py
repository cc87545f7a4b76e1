"""The summary at the end of a run: one line a benchmark, and its details under -v."""

from __future__ import annotations  # pytest 8.1 does not export TerminalReporter

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pytest

from pytest_mlx.machine import ESTIMATED, describe
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report import profile_text, summary, wording, work_text
from pytest_mlx.report.estimate_text import chip_columns, describe_estimate
from pytest_mlx.report.formatting import (
    Columns,
    binding_limit,
    duration,
    memory_figures,
    name_with_values,
    one_line,
    percent,
    rates,
    size,
    some_of,
    with_precision,
)
from pytest_mlx.report.sweeps import split_sweeps
from pytest_mlx.results.records import Result, Run

Lines = Iterator[tuple[str, str | None]]  # each with its colour
_GAP = "  "
_LEAST_NAME_WIDTH = 16
_MOST_CHIP_TABLES = 3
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
_COLOURS = {"faster": "green", "inconclusive": "yellow", "unknown": "yellow"}
# The headings of the summary's columns that fit a terminal.
_TIMED = {"Time": "median", "Rate": "rate"}
_COUNTED = {
    "Operations": "operations",
    "FLOPs": "FLOPs",
    "Bytes": "bytes",
    "Waits": "waits",
    "Peak memory": "peak memory",
}


def write_summary(
    reporter: pytest.TerminalReporter, run: Run, notes: Sequence[str], errors: Sequence[str]
) -> None:
    reporter.ensure_newline()
    reporter.section("mlx")
    width, verbose = reporter.config.get_terminal_writer().fullwidth, reporter.verbosity > 0
    for line, colour in summary_lines(run, width, verbose):
        reporter.write_line(line, **({colour: True} if colour else {}))
    for note in notes:
        for line, _ in _prose(note):
            reporter.write_line(line, yellow=note.startswith("warning"))
    for error in errors:
        reporter.write_line(f"ERROR: {one_line(error)}", red=True)


def summary_lines(run: Run, width: int, verbose: bool) -> Lines:
    found = summary.summarize(run)
    if devices := sorted({result.device for result in run.results if result.device}):
        where = f"; run on the {' and '.join(devices).upper()}" * (run.hardware.model != ESTIMATED)
        yield from _prose(describe(run.hardware) + where)
    # pytest has shown the failures.
    passing = [entry for entry in found.alerts if not (entry.result and entry.result.outcome == "failed")]
    yield from _entries(passing, "yellow")
    if suite := [one for kind in _TITLES for one in run.results if one.kind == kind]:
        heading, *rows = _table(suite, {"": _names(suite)}, _columns(suite, _TIMED), None)
        yield heading, None
        for index, (result, row) in enumerate(zip(suite, rows, strict=True)):
            if not index or result.kind != suite[index - 1].kind:
                arrays = f", {size(result.array_bytes or 0)} arrays" * (result.kind == "bandwidth")
                yield _TITLES[result.kind or ""] + arrays, "bold"
            yield from _row(result, row, verbose)
    alone, sweeps = split_sweeps(run.results)
    tables = [("your benchmarks", alone, {"": _names(alone)}, _columns(alone, _TIMED))] if alone else []
    for sweep in sweeps:
        tables.append((sweep.title, sweep.results, sweep.parameters(), sweep.figures("median", "ratio")))
    for title, results, names, figures in tables:
        heading, *rows = _table(results, names, figures, None if verbose else width)
        yield from ((title, "bold"), (heading, None))
        for result, row in zip(results, rows, strict=True):
            yield from _row(result, row, verbose)
    yield from _entries(found.remarks, None)
    for result in run.results:
        if result.speedup and result.speedup_low and result.speedup_high:
            interval = f"{result.speedup_low:.2f} to {result.speedup_high:.2f}"
            yield from _prose(f"{some_of([result.id])}: speedup {result.speedup:.2f}x ({interval})")
        if result.estimate:
            yield f"estimate of {one_line(result.id)} on {one_line(result.estimate.machine)}", "bold"
            yield from _prose(describe_estimate(result, ranges=True), "  ")
            if result.estimate.chips and (verbose or len(run.results) <= _MOST_CHIP_TABLES):
                (heading, chips), *speeds = chip_columns(result.estimate).items()
                yield from ((row, None) for row in _lay_out({heading: chips}, dict(speeds), {}, None))
        if result.profile:
            yield f"profile of {name_with_values(result)}", "bold"
            yield from _profile_lines(result, result.profile, width, verbose)
    yield from _entries(summary.advice(run), "bold")
    for note in found.notes:
        yield from _prose(note)


def _entries(entries: Iterable[summary.Entry], colour: str | None) -> Lines:
    """Say each thing once, after the benchmarks that it is about."""
    about: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        about.setdefault((entry.title, *wording.plain(entry.lines)), []).append(entry.id)
    for (title, *lines), ids in about.items():
        names = [f"{title.lower()}: {one_line(one)}" for one in ids] if title else [f"{some_of(ids)}:"]
        yield from ((name, colour) for name in names)
        for line in lines:
            yield from _prose(line, "  ")


def _prose(text: str, indent: str = "") -> Lines:
    """A path or an id stays whole, so that it can be copied."""
    lines = textwrap.wrap(
        one_line(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return ((line, None) for line in lines)


def _profile_lines(result: Result, profile: Profile, width: int, verbose: bool) -> Lines:
    yield from _prose(" ".join(profile_text.describe_profile(profile)), "  ")
    for table in profile_text.profile_tables(result, profile_text.ROWS if verbose else _PROFILE_ROWS):
        yield f"  {table.title}", None
        figures, sources = table.figures, ["", *table.texts.pop("source", ())]
        for spare in () if verbose else ("rate", "of ceiling"):
            if max(map(len, _lay_out({}, figures, table.texts, None))) + 2 > width:
                figures.pop(spare, None)
        for row, source in itertools.zip_longest(_lay_out({}, figures, table.texts, None), sources):
            yield f"  {row}", None
            yield from _prose(source or "", " " * 8)


def _names(results: Sequence[Result]) -> list[str]:
    """Each id without its file, unless another file has a test of that name."""
    short = [result.id.partition("::")[2] for result in results]
    uses = Counter(short)
    return [
        with_precision(one_line(result.name or (name if name and uses[name] == 1 else result.id)), result)
        for result, name in zip(results, short, strict=True)
    ]


def _columns(results: Sequence[Result], headings: dict[str, str]) -> Columns:
    return {
        headings[heading]: cells for heading, cells in summary.table(results).items() if heading in headings
    }


def _table(results: Sequence[Result], names: Columns, figures: Columns, width: int | None) -> list[str]:
    remarks = {"verdict": list(map(_verdict, results)), "change (interval)": list(map(_change, results))}
    figures = figures | _columns(results, {"Of peak": "peak"})
    if not any(result.seconds for result in results):
        figures |= _columns(results, _COUNTED)
        remarks |= _columns(results, {"Work change": "change"})
    return _lay_out(names, figures, remarks, width)


def _row(result: Result, row: str, verbose: bool) -> Lines:
    yield row, "red" if result.outcome == "failed" else _COLOURS.get(_verdict(result))
    if verbose:
        yield from _prose("; ".join(_details(result)), "    ")


def _verdict(result: Result) -> str:
    first, *others = wording.verdicts(result) or [""]
    if "changed output" in others:
        return f"{first}, changed output"
    return first.upper() if first == result.outcome else first


def _change(result: Result) -> str:
    change = result.change
    return f"{change.estimate:+.0%} ({change.low:+.0%}, {change.high:+.0%})" if change else ""


def _details(result: Result) -> Iterator[str]:
    if result.kind not in (None, "operator"):
        return
    yield from map(str, rates(result)[1:])
    if result.kind is None and result.spread is not None:
        yield f"spread {percent(result.spread)}"
    if limit := binding_limit(result):
        yield f"{limit}-bound"
    if result.ceiling_efficiency is not None:
        precision = " (TF32)" if result.tf32 and result.bound == "compute" else ""
        yield f"{percent(result.ceiling_efficiency)} of the measured ceiling{precision}"
    if result.kind is None:
        memory = memory_figures(result).items()
        yield from (f"{name} memory {size(held)}" for name, held in memory if held is not None)
        if result.work:
            yield work_text.describe_work(result.work)
        if result.leak_bytes_per_call:
            yield f"leaks {size(result.leak_bytes_per_call)} a call"
        if result.first_call_seconds and result.warmup_seconds:
            yield f"first call {duration(result.first_call_seconds)}"
            yield f"warm-up {duration(result.warmup_seconds)}"
        if result.seconds and result.dispatch_seconds and result.dispatch_seconds > result.seconds / 20:
            yield f"dispatch alone takes {duration(result.dispatch_seconds)}"


def _lay_out(names: Columns, figures: Columns, remarks: Columns, width: int | None) -> list[str]:
    """Return the headings' line, then the rows. Figures are aligned right, and empty columns left out.

    To fit `width`, the first column of names is shortened, but never so that two read alike.
    """
    parts = ((names, str.ljust), (figures, str.rjust), (remarks, str.ljust))
    columns = [
        ([heading, *cells], pad) for part, pad in parts for heading, cells in part.items() if any(cells)
    ]
    widths = [max(map(len, cells)) for cells, _ in columns]
    if width is not None:
        room = width - sum(widths[1:]) - len(_GAP) * len(widths)
        widths[0] = min(widths[0], max(room, _LEAST_NAME_WIDTH))
        columns[0] = _shortened(columns[0][0], widths[0]), columns[0][1]
    padded = [[pad(cell, one) for cell in cells] for (cells, pad), one in zip(columns, widths, strict=True)]
    return [(_GAP + _GAP.join(row)).rstrip() for row in zip(*padded, strict=True)]


def _shortened(names: list[str], width: int) -> list[str]:
    """A test's name ends with what is most its own."""
    short = {name: name if len(name) <= width else "..." + name[3 - width :] for name in names}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else name for name in names]
