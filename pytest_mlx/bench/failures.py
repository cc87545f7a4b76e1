"""A result with its verdict, and the message for each reason that analysis/reasons.py finds to fail it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_mlx.judge.reasons import (
    TIME_REASONS,
    Gates,
    Reason,
    efficiency,
    reasons_to_fail,
    share_of_peak,
)
from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.ceilings import Peak
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.counting.sites import source_file
from pytest_mlx.report.formatting import binding_limit, percent, significant, size
from pytest_mlx.report.line_text import describe_causes
from pytest_mlx.report.verdict_text import (
    accept_command,
    describe_change,
    describe_trade,
    known_slowdown_causes,
    with_verdict,
)
from pytest_mlx.report.work_text import describe_more_work, describe_reason
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Cause, Result, Run


def judged(
    result: Result,
    verdict: Verdict | None,
    benchmark: Benchmark,
    fail_on: Collection[str],
    recorder: Recorder,
) -> Result:
    """Return the result with its verdict, and with the message that fails its test if anything does."""
    run = recorder.run
    gates = verdict_gates(verdict, fail_on, run) if verdict else Gates()
    if verdict:
        result = with_verdict(result, verdict, run)
        result = replace(
            result, causes=tuple(_with_file(cause, recorder.repository) for cause in result.causes)
        )
    if not result.rate_of:  # the limits are on the call, which has a result of its own
        floor = benchmark.built_in.floor if benchmark.built_in else None
        gates = _with_peak(gates, benchmark.peak, floor)._replace(
            max_memory=benchmark.options.max_memory, min_efficiency=benchmark.options.min_efficiency
        )
    reasons = reasons_to_fail(result, gates)
    messages = [
        *(_verdict_messages(reasons, result, verdict, run) if verdict else ()),
        *_limit_messages(reasons, result, gates),
        *_kernel_messages(reasons, result, gates, benchmark.peak, run.conditions),
    ]
    return replace(result, failure="\n".join(messages) or None)


def _with_file(cause: Cause, repository: str) -> Cause:
    if (file := source_file(cause.path)) and file.is_relative_to(repository):
        return replace(cause, file=file.relative_to(repository).as_posix())
    return cause


def verdict_gates(verdict: Verdict, fail_on: Collection[str], run: Run) -> Gates:
    restarted = bool(verdict.accepted_reason) or verdict.other_method
    return Gates(fail_on, restarted, run.hardware.virtual is False, verdict.unresolved_runs)


def memory_failure(options: BenchmarkOptions, peak_bytes: int) -> str | None:
    """Check max_memory in a run that records no result."""
    result, gates = Result("", None, peak_memory_bytes=peak_bytes), Gates(max_memory=options.max_memory)
    return next(_limit_messages(reasons_to_fail(result, gates), result, gates), None)


def bandwidth_failure(
    name: str, gbs: float, floor: float | None, peak: Peak | None, conditions: Mapping[str, str]
) -> str | None:
    """Check a built-in kernel's rate against the peak and a floor."""
    result = Result(name, None, kind="bandwidth", name=name, bandwidth_gbs=gbs)
    gates = _with_peak(Gates(), peak, floor)
    return next(_kernel_messages(reasons_to_fail(result, gates), result, gates, peak, conditions), None)


def describe_leak(bytes_per_call: int) -> str:
    return f"memory leak: {size(bytes_per_call)} more stays in use after every call"


def _with_peak(gates: Gates, peak: Peak | None, floor: float | None) -> Gates:
    return gates._replace(peak_gbs=peak.gbs, lowest_peak_gbs=peak.floor_gbs, floor=floor) if peak else gates


def _verdict_messages(reasons: Sequence[Reason], result: Result, verdict: Verdict, run: Run) -> Iterator[str]:
    titles = {
        Reason.SLOWER: "slower",
        Reason.STAYED_INCONCLUSIVE: f"inconclusive in {verdict.unresolved_runs} runs in a row",
        Reason.INCONCLUSIVE: "inconclusive (--mlx-fail-on)",
    }
    on_time, on_work = TIME_REASONS.intersection(reasons), Reason.MORE_WORK in reasons
    regressed = on_time or on_work or Reason.MORE_MEMORY in reasons

    def lines(*kinds: str) -> list[str]:
        return [f"  {text}" for text in describe_causes([one for one in result.causes if one.kind in kinds])]

    if regressed and (trade := describe_trade(verdict)):
        yield trade
    for reason in on_time:
        title, *details = f"{titles[reason]}: {describe_change(result)}".split("\n")
        yield from (title, *(lines("python") if on_work else lines("python", "promotion", "work")), *details)
        yield from (f"  {cause}" for cause in known_slowdown_causes(run.conditions))
    if verdict.work and on_work:
        yield from (describe_more_work(verdict.work), *lines("promotion", "work"))
    if verdict.work and (on_time or on_work) and (difference := describe_reason(verdict.work)):
        yield f"  {difference}"
    if Reason.MORE_MEMORY in reasons:
        yield from (result.memory_reason or "", *lines("memory"))
    if Reason.WORK_NOT_COMPARED in reasons:
        yield f"no verdict on work (--mlx-fail-on): {result.work_reason}"
    if regressed and verdict.against and verdict.reason:
        yield f"  {verdict.reason}"
    if regressed:
        yield f"If this is intended: {accept_command(result.id)}"
    if Reason.NEW in reasons:
        why = (
            verdict.reason
            or "this machine has no baseline for it; --mlx-save adds one, in a run without this flag"
        )
        yield f"new (--mlx-fail-on): {why}"


def _limit_messages(reasons: Sequence[Reason], result: Result, gates: Gates) -> Iterator[str]:
    if Reason.OVER_MAX_MEMORY in reasons:
        peak, limit = result.peak_memory_bytes or 0, gates.max_memory or 0
        yield (
            f"peak memory is {size(peak)} ({peak:,} bytes), "
            f"over max_memory of {size(limit)} ({limit:,} bytes)"
        )
    if Reason.UNDER_MIN_EFFICIENCY in reasons:
        yield _describe_efficiency(result, gates)
    if Reason.LEAK in reasons:
        yield f"{describe_leak(result.leak_bytes_per_call or 0)}, so it passes any max_memory in the end"


def _describe_efficiency(result: Result, gates: Gates) -> str:
    if (share := efficiency(result, gates)) is None:
        return "min_efficiency cannot be checked: there is no peak, and no ceiling could be measured"
    if share_of_peak(result, gates):
        limit = f"the peak of {significant(gates.lowest_peak_gbs or 0)} GB/s"
    else:
        limit = "the ceiling measured in this run"
    if result.bandwidth_gbs and result.bound != "compute":
        rate = f"{significant(result.bandwidth_gbs)} GB/s"
    else:
        rate = f"{significant(result.gflops or 0)} GFLOP/s"
    least = percent(gates.min_efficiency or 0)
    bound = f". The work is bound by {result.bound}." if binding_limit(result) else ""
    return f"{rate} is {percent(share)} of {limit}; min_efficiency is {least}{bound}"


def _kernel_messages(
    reasons: Sequence[Reason], result: Result, gates: Gates, peak: Peak | None, conditions: Mapping[str, str]
) -> Iterator[str]:
    gbs, floor = result.bandwidth_gbs or 0, gates.floor or 0
    measured = f"{result.name} measured {significant(gbs)} GB/s"
    if peak and Reason.IMPOSSIBLE_RATE in reasons:
        yield (
            f"measuring error: {measured}, {percent(gbs / peak.gbs)} of {peak.describe(peak.gbs)}; "
            f"expected at most {percent(IMPOSSIBLE_SHARE)}.\n"
            "Likely causes: the peak is too low for this machine; the arrays fit in a cache; "
            "work was skipped."
        )
    elif peak and Reason.UNDER_FLOOR in reasons:
        usual = [
            "other work is using the device or its memory",
            "heat",
            "the peak is too high for this machine",
        ]
        yield (
            f"{measured}, {percent(gbs / peak.floor_gbs)} of {peak.describe(peak.floor_gbs)}; "
            f"expected at least {significant(floor * peak.floor_gbs)} GB/s ({percent(floor)}).\n"
            f"Likely causes: {'; '.join(known_slowdown_causes(conditions) + usual)}."
        )
