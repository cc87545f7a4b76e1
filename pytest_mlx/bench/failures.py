"""Every reason for which a benchmark fails its test."""

from collections.abc import Collection, Iterator, Mapping

from pytest_mlx.analysis.roofline import Rates, Roofline
from pytest_mlx.analysis.verdicts import Verdict
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.floors import Peak
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.measure.timing import Timing
from pytest_mlx.report.formatting import binding_limit, percent, significant, size
from pytest_mlx.report.verdict_text import (
    accept_command,
    describe_change,
    describe_memory,
    known_slowdown_causes,
    to_change,
)
from pytest_mlx.report.work_text import describe_more_work, describe_reason
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Run

UNRESOLVED_RUNS_THAT_FAIL = 3


def find_failure(
    benchmark: Benchmark,
    timing: Timing,
    rates: Rates,
    roofline: Roofline,
    verdict: Verdict | None,
    fail_on: Collection[str],
    run: Run,
) -> str | None:
    """Return the message that fails the test, or None."""
    options, built_in = benchmark.options, benchmark.built_in
    messages = [
        *(_verdict_failures(benchmark, timing, verdict, fail_on, run) if verdict else ()),
        memory_failure(options, timing.peak_memory_bytes),
        _efficiency_failure(options, rates, roofline, benchmark.peak),
    ]
    if options.max_memory is not None and timing.memory.leak_bytes:
        messages.append(f"{describe_leak(timing.memory.leak_bytes)}, so it passes any max_memory in the end")
    if built_in and built_in.kind == "bandwidth":
        gbs = rates.bandwidth_gbs or 0
        messages.append(bandwidth_failure(built_in.name, gbs, built_in.floor, benchmark.peak, run.conditions))
    return "\n".join(filter(None, messages)) or None


def fails_on_time(verdict: Verdict, fail_on: Collection[str], hardware: HardwareInfo) -> bool:
    if verdict.time == "inconclusive":
        return "inconclusive" in fail_on or _stayed_unresolved(verdict, hardware)
    return verdict.time == "slower"


def _stayed_unresolved(verdict: Verdict, hardware: HardwareInfo) -> bool:
    """Bare metal has no neighbours that could explain three slow runs in a row."""
    return hardware.virtual is False and verdict.unresolved_runs >= UNRESOLVED_RUNS_THAT_FAIL


def _verdict_failures(
    benchmark: Benchmark, timing: Timing, verdict: Verdict, fail_on: Collection[str], run: Run
) -> Iterator[str]:
    on_time = fails_on_time(verdict, fail_on, run.hardware)
    if on_time and verdict.change:
        title = "slower" if verdict.time == "slower" else "inconclusive (--mlx-fail-on)"
        if _stayed_unresolved(verdict, run.hardware):
            title = f"inconclusive in {verdict.unresolved_runs} runs in a row"
        paired = verdict.against is not None
        yield f"{title}: {describe_change(to_change(verdict.change), benchmark.options.bytes, paired)}"
        yield from (f"  {cause}" for cause in known_slowdown_causes(run.conditions))
    if verdict.work and verdict.fails_on_work:
        yield describe_more_work(verdict.work)
    if (on_time or verdict.fails_on_work) and verdict.work and (reason := describe_reason(verdict.work)):
        yield f"  {reason}"
    if verdict.memory == "larger":
        yield describe_memory(verdict.memory, timing.peak_memory_bytes, verdict.baseline_memory_bytes)
    if on_time or verdict.regressed:
        yield f"If this is intended: {accept_command(benchmark.id)}"
    elif verdict.time == "new" and "new" in fail_on and not verdict.accepted_reason:
        why = verdict.reason or "this machine has no baseline for it; --mlx-save adds one"
        yield f"new (--mlx-fail-on): {why}"


def memory_failure(options: BenchmarkOptions, peak_bytes: int) -> str | None:
    if options.max_memory is None or peak_bytes <= options.max_memory:
        return None
    return (
        f"peak memory is {size(peak_bytes)} ({peak_bytes:,} bytes), "
        f"over max_memory of {size(options.max_memory)} ({options.max_memory:,} bytes)"
    )


def describe_leak(bytes_per_call: int) -> str:
    return f"memory leak: {size(bytes_per_call)} more stays in use after every call"


def _efficiency_failure(
    options: BenchmarkOptions, rates: Rates, roofline: Roofline, peak: Peak | None
) -> str | None:
    if options.min_efficiency is None:
        return None
    if peak and rates.bandwidth_gbs and roofline.bound != "compute":
        share = rates.bandwidth_gbs / peak.floor_gbs
        limit = f"the peak of {significant(peak.floor_gbs)} GB/s"
    elif roofline.ceiling_efficiency is not None:
        share, limit = roofline.ceiling_efficiency, "the ceiling measured in this run"
    else:
        return "min_efficiency cannot be checked: there is no peak, and no ceiling could be measured"
    if share >= options.min_efficiency:
        return None
    if rates.bandwidth_gbs and roofline.bound != "compute":
        rate = f"{significant(rates.bandwidth_gbs)} GB/s"
    else:
        rate = f"{significant(rates.gflops or 0)} GFLOP/s"
    bound = f". The work is bound by {roofline.bound}." if binding_limit(roofline) else ""
    return (
        f"{rate} is {percent(share)} of {limit}; min_efficiency is {percent(options.min_efficiency)}{bound}"
    )


def bandwidth_failure(
    name: str, gbs: float, floor: float | None, peak: Peak | None, conditions: Mapping[str, str]
) -> str | None:
    """Check a built-in kernel's rate against the peak and the floor."""
    if peak is None:
        return None
    measured = f"{name} measured {significant(gbs)} GB/s"
    if gbs > IMPOSSIBLE_SHARE * peak.gbs:
        return (
            f"measuring error: {measured}, {percent(gbs / peak.gbs)} of {peak.describe(peak.gbs)}; "
            f"expected at most {percent(IMPOSSIBLE_SHARE)}.\n"
            "Likely causes: the peak is too low for this machine; the arrays fit in a cache; "
            "work was skipped."
        )
    if floor is None or gbs >= floor * peak.floor_gbs:
        return None
    usual = ["other work is using the device or its memory", "heat", "the peak is too high for this machine"]
    return (
        f"{measured}, {percent(gbs / peak.floor_gbs)} of {peak.describe(peak.floor_gbs)}; "
        f"expected at least {significant(floor * peak.floor_gbs)} GB/s ({percent(floor)}).\n"
        f"Likely causes: {'; '.join(known_slowdown_causes(conditions) + usual)}."
    )
