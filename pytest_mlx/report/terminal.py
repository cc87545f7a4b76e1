"""The summary at the end of a run, made for 80 columns."""

from __future__ import annotations  # pytest 8.1 does not export TerminalReporter

import textwrap
from collections.abc import Iterator, Sequence

import pytest

from pytest_mlx.machine.description import describe
from pytest_mlx.report import findings, work_text
from pytest_mlx.report.formatting import (
    binding_limit,
    duration,
    one_line,
    percent,
    rate,
    rates,
    size,
    with_precision,
)
from pytest_mlx.results.records import Result, Run

_WIDTH = 80
_NAME_WIDTH = 16
_TITLES = {
    "bandwidth": "bandwidth",
    "sweep": "add, by array size",
    "dispatch": "dispatch",
    "matmul": "matmul",
    "quantized": "quantized matvec",
    "operator": "operators",
    None: "your benchmarks",
}
_COLOURS = {"faster": "green", "inconclusive": "yellow", "slower": "red"}


def write_summary(
    reporter: pytest.TerminalReporter, run: Run, notes: Sequence[str], errors: Sequence[str]
) -> None:
    reporter.ensure_newline()
    reporter.section("mlx")
    for line, colour in summary_lines(run) if run.results else ():
        reporter.write_line(line, **({colour: True} if colour else {}))
    changed = "; ".join(findings.differences(run))
    for text in (
        changed and f"changed since the baseline: {changed}",
        work_text.describe_estimates(run),
        findings.sensitivity(run),
        run.judging,
    ):
        for line in _wrapped(one_line(text or "")):
            reporter.write_line(line)
    if run.vanished:
        reporter.write_line("vanished (in the history, but no longer in the project):", yellow=True)
        for result_id in run.vanished:
            reporter.write_line(f"  {one_line(result_id)}")
    for note in notes:
        for line in _wrapped(one_line(note)):
            reporter.write_line(line, yellow=note.startswith("warning"))
    for error in errors:
        reporter.write_line(f"ERROR: {one_line(error)}", red=True)


def summary_lines(run: Run) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour."""
    devices = " and ".join(sorted({result.device or "?" for result in run.results}))
    yield from ((line, None) for line in _wrapped(f"{describe(run.hardware)}; run on the {devices.upper()}"))
    judged = any(result.change for result in run.results)
    with_peak = any(result.efficiency is not None for result in run.results)
    yield (
        _row("", "median", "rate", "peak" if with_peak else "", "verdict", "change (interval)" * judged),
        None,
    )
    for kind, title in _TITLES.items():
        results = [result for result in run.results if result.kind == kind]
        if results and kind == "bandwidth":
            yield f"{title}, {size(results[0].array_bytes or 0)} arrays", "bold"
        elif results:
            yield title, "bold"
        for result in results:
            colour = "red" if result.outcome == "failed" else _COLOURS.get(result.verdict or "")
            yield from ((line, colour) for line in _result_lines(result, _name(result, results)))
            yield from ((line, None) for line in _wrapped("; ".join(_details(result)), indent="    "))


def _name(result: Result, others: Sequence[Result]) -> str:
    """The id without its file, unless another file has a test of that name."""
    short = result.id.partition("::")[2]
    unique = sum(other.id.partition("::")[2] == short for other in others) == 1
    return with_precision(one_line(result.name or (short if short and unique else result.id)), result)


def _result_lines(result: Result, name: str) -> Iterator[str]:
    if len(name) > _NAME_WIDTH - 2:
        yield from textwrap.wrap(name, _WIDTH, initial_indent="  ", subsequent_indent="  ")
        name = ""
    verdict = result.verdict or ""
    if result.outcome != "passed" and result.verdict != "slower":
        verdict = result.outcome.upper()
    yield _row(
        f"  {name}",
        duration(result.seconds),
        rate(result),
        "" if result.efficiency is None else percent(result.efficiency),
        verdict,
        _change(result),
    )


def _change(result: Result) -> str:
    change = result.change
    return f"{change.estimate:+.0%} ({change.low:+.0%}, {change.high:+.0%})" if change else ""


def _row(name: str, time: str, speed: str, share: str, verdict: str, change: str) -> str:
    return f"{name:<{_NAME_WIDTH}}{time:>9} {speed:>15} {share:>4} {verdict:<12} {change}".rstrip()


def _details(result: Result) -> Iterator[str]:
    if result.speedup and result.speedup_low and result.speedup_high:
        yield f"speedup {result.speedup:.2f}x ({result.speedup_low:.2f} to {result.speedup_high:.2f})"
    if result.kind == "operator":
        yield from rates(result)[1:]
        yield from _roofline(result)
    if result.kind is None:
        yield from rates(result)[1:]
        yield f"spread {percent(result.spread or 0)}"
        yield from _roofline(result)
        yield f"peak memory {size(result.peak_memory_bytes or 0)}"
        if result.work:
            yield one_line(work_text.describe_work(result.work))
        if result.leak_bytes_per_call:
            yield f"leaks {size(result.leak_bytes_per_call)} a call"
        if result.first_call_seconds and result.warmup_seconds:
            yield f"first call {duration(result.first_call_seconds)}"
            yield f"warm-up {duration(result.warmup_seconds)}"
        if result.dispatch_seconds and result.dispatch_seconds > result.seconds / 20:
            yield f"dispatch alone takes {duration(result.dispatch_seconds)}"
    if result.memory_verdict in ("smaller", "larger"):
        yield f"memory {result.memory_verdict} (was {size(result.baseline_memory_bytes or 0)})"
    if work := work_text.describe_verdict(result):
        yield one_line(work)
    if result.reason:
        yield one_line(result.reason)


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
