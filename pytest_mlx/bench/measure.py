"""From a benchmark to its Result, for the fixture and the built-in suite alike."""

from collections.abc import Callable

from pytest_mlx.analysis.roofline import Rates, Roofline, find_rates, find_roofline
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.ceilings import Ceilings
from pytest_mlx.bench.failures import judged
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.timing import Timing, rounded, time_workload
from pytest_mlx.results.records import Result


def measure(session: Benchmarking, benchmark: Benchmark) -> Result:
    """Time it, judge it, and hand the result to the recorder."""
    options, built_in, compared = benchmark.options, benchmark.built_in, benchmark.comparison
    case, recorder, ceilings = benchmark.case, session.recorder, session.ceilings(benchmark.target)
    run = recorder.run  # its conditions are read before the device is busy

    timing, verdict = session.judge(benchmark, _timer(benchmark))
    peak_gbs = benchmark.peak.gbs if benchmark.peak else None
    rates = find_rates(timing.seconds, options.bytes, options.flops, options.tokens, peak_gbs)
    # The other built-in kernels are what the roofline is drawn from.
    under_roofs = (built_in is None or built_in.kind == "operator") and not session.is_side
    roofline = _roofline(benchmark, timing.seconds, rates, ceilings) if under_roofs else Roofline()
    uses_matmul = roofline.ceiling_gflops or (built_in and built_in.kind == "matmul")
    file, line = (None, None) if built_in else recorder.location(benchmark.item)

    result = Result(
        id=benchmark.id,
        device=benchmark.target.name,
        kind=built_in.kind if built_in else None,
        name=built_in.name if built_in else None,
        array_bytes=built_in.array_bytes if built_in else None,
        file=file,
        line=line,
        workload=benchmark.identity,
        test=case.test if case and case.labels else None,
        parameters=case.labels if case else {},
        group=pytest_benchmark.group_of(benchmark.fixture) if case else None,
        seconds=timing.seconds,
        samples=timing.samples,
        rounds=len(timing.samples),
        calls_per_sample=timing.calls_per_sample,
        spread=rounded(timing.spread),
        first_call_seconds=benchmark.first.seconds,
        warmup_seconds=rounded(timing.warmup_seconds),
        dispatch_seconds=None if session.is_side else ceilings.dispatch.call_seconds,
        bytes=options.bytes,
        flops=options.flops,
        tokens=options.tokens,
        **vars(rates),
        **vars(roofline),
        tf32=ceilings.tf32 if uses_matmul and benchmark.first.dtype == "float32" else None,
        peak_memory_bytes=timing.peak_memory_bytes,
        leak_bytes_per_call=timing.memory.leak_bytes,
        speedup=compared.speedup if compared else None,
        speedup_low=compared.low if compared else None,
        speedup_high=compared.high if compared else None,
        work=verdict.work.work if verdict and verdict.work else benchmark.work,  # the one that was judged
        tolerance=options.tolerance,
    )
    if not session.is_side:
        result = judged(result, verdict, benchmark, session.options.fail_on, run)
    recorder.hold(benchmark.item, benchmark.fixture, result)
    return result


def _timer(benchmark: Benchmark) -> Callable[[], Timing]:
    """Return a function that times the benchmark. Peak memory is repeatable, so it is measured once."""
    memory = None

    def time() -> Timing:
        nonlocal memory
        if memory is None and benchmark.built_in:
            memory = kernel_memory(benchmark.workload)
        timing = time_workload(benchmark.workload, benchmark.rule, memory)
        memory = timing.memory
        return timing

    return time


def _roofline(benchmark: Benchmark, seconds: float, rates: Rates, ceilings: Ceilings) -> Roofline:
    gbs = ceilings.bandwidth_gbs() if rates.bandwidth_gbs else None
    gflops = ceilings.gflops(benchmark.first.dtype) if rates.gflops else None
    return find_roofline(seconds, rates, benchmark.first.operations, gbs, gflops, ceilings.dispatch)
