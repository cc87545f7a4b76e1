"""From a benchmark to its results, for the fixture and the built-in suite alike."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.edits import with_edits
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.counting.estimate import estimate, with_memory
from pytest_mlx.hardware.machines import machine_of
from pytest_mlx.judge import limits
from pytest_mlx.judge.roofline import with_roofline
from pytest_mlx.judge.verdicts import slow_conditions
from pytest_mlx.machine.current import chip_table
from pytest_mlx.measure.stopping import rounded
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.profiling.run import estimate_profile, profile_workload
from pytest_mlx.report.wording import worded
from pytest_mlx.results.measurement import rate_name
from pytest_mlx.results.records import Finding, Result


def measure(session: Benchmarking, benchmark: Benchmark, findings: Sequence[Finding] = ()) -> Result:
    """Measure and judge it, and hand its row and those of its rates to the recorder. Return the first."""
    call, *rates = (_placed(result, session, benchmark) for result in session.judge(benchmark))
    call = _with_rates(call, benchmark)
    # A side of a paired run leaves ceilings and gates to the user's own run.
    if session.is_side:
        return call
    call = _with_ceilings(_beside_estimate(call, session), session, benchmark)
    if session.options.profile and session.estimator and call.work and call.work.knows("bytes"):
        call = replace(call, profile=estimate_profile(benchmark.workload, call.work))
    call = replace(call, findings=(*call.findings, *findings, *_limits(call, benchmark, session)))
    results = [worded(with_edits(result, session.recorder.repository)) for result in (call, *rates)]
    for result in results:
        session.recorder.hold(benchmark.item, benchmark.fixture, result)
    return results[0]


def profile_lines(session: Benchmarking, benchmark: Benchmark) -> Profile:
    work, dispatch = benchmark.counted.work, session.ceilings(benchmark.target).dispatch
    assert work is not None
    return profile_workload(
        benchmark.workload, work.operations, dispatch.of_call(work.operations, work.waits)
    )


def _placed(result: Result, session: Benchmarking, benchmark: Benchmark) -> Result:
    """Add what kind of benchmark it is, and where."""
    if built_in := benchmark.built_in:
        return replace(result, kind=built_in.kind, name=built_in.name, array_bytes=built_in.array_bytes)
    assert benchmark.case is not None
    case = benchmark.case.named(rate_name(result)) if result.rate_of else benchmark.case
    return replace(
        session.recorder.located(result, benchmark.item),
        id=case.id,
        test=case.test if case.labels else None,
        parameters=case.labels,
        group=pytest_benchmark.group_of(benchmark.fixture),
        tolerance=benchmark.options.tolerance,
    )


def _with_rates(result: Result, benchmark: Benchmark) -> Result:
    """Add what the benchmark declares, and the rates that follow from it."""
    options, seconds = benchmark.options, result.seconds
    items, unit = options.items or (None, None)
    result = replace(
        result, bytes=options.bytes, flops=options.flops, tokens=options.tokens, items=items, unit=unit
    )
    if seconds is None:
        return result
    result = replace(
        result,
        bandwidth_gbs=options.bytes and options.bytes / seconds / 1e9,
        gflops=options.flops and options.flops / seconds / 1e9,
        tokens_per_second=options.tokens and options.tokens / seconds,
        items_per_second=items and rounded(items / seconds),
    )
    if benchmark.peak and result.bandwidth_gbs:
        peak_gbs = benchmark.peak.gbs
        result = replace(result, peak_bandwidth_gbs=peak_gbs, efficiency=result.bandwidth_gbs / peak_gbs)
    if compared := benchmark.comparison:
        result = replace(
            result, speedup=compared.speedup, speedup_low=compared.low, speedup_high=compared.high
        )
    return result


def _with_ceilings(result: Result, session: Benchmarking, benchmark: Benchmark) -> Result:
    """Set its rates, and those of its profile's lines, against the best that the machine reaches."""
    if result.seconds is None:
        return result
    ceilings, first = session.ceilings(benchmark.target), benchmark.first
    if result.kind in (None, "operator"):  # the other built-in kernels are what the roofline is drawn from
        gbs = ceilings.bandwidth_gbs() if result.bandwidth_gbs else None
        gflops = ceilings.gflops(first.dtype) if result.gflops else None
        result = with_roofline(result, gbs, gflops, ceilings.dispatch.of_call(first.operations))
    if (result.ceiling_gflops or result.kind == "matmul") and first.dtype == "float32":
        result = replace(result, tf32=ceilings.tf32)

    if session.options.profile and benchmark.case and result.work:
        profile = result.profile or profile_lines(session, benchmark)
        if any(stack.seconds for stack in profile.stacks) and result.work.knows("bytes"):
            dtypes = {line.dtypes[0] for line in result.work.by_line.values() if line.flops}
            rates = {dtype: rate for dtype in sorted(dtypes) if (rate := ceilings.gflops(dtype))}
            profile = replace(profile, ceiling_bandwidth_gbs=ceilings.bandwidth_gbs(), ceiling_gflops=rates)
        result = replace(result, profile=profile)
    return replace(result, dispatch_seconds=ceilings.dispatch.call_seconds)


def _beside_estimate(result: Result, session: Benchmarking) -> Result:
    """Add to a time on a Mac what --mlx-estimate would make of its count."""
    is_bare_mac = session.hardware.apple_silicon and not session.hardware.virtual
    if is_bare_mac and result.seconds and result.work and result.device == "gpu" and not result.kind:
        with contextlib.suppress(ValueError):  # the chip table lacks this machine
            found = estimate(result.work, machine_of(session.hardware, chip_table(session.config)), {})
            found = with_memory(found, result.work, result.total_memory_bytes)
            return replace(result, estimate=replace(found, chips={}))
    return result


def _limits(result: Result, benchmark: Benchmark, session: Benchmarking) -> list[Finding]:
    options, built_in = benchmark.options, benchmark.built_in
    found = limits.memory_limit(
        result.peak_memory_bytes or 0, result.leak_bytes_per_call or 0, options.max_memory
    )
    found += limits.efficiency_limit(result, options.min_efficiency, benchmark.peak)
    if built_in and built_in.kind == "bandwidth":
        found += limits.bandwidth_limit(
            built_in.name, result.bandwidth_gbs or 0, built_in.floor, benchmark.peak
        )
        if found:
            found += slow_conditions(session.recorder.run.conditions)
    return found
