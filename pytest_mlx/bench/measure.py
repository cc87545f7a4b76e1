"""From a benchmark to its Result, for the fixture and the built-in suite alike."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from pytest_mlx.judge.roofline import Rates, Roofline, find_rates, find_roofline
from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.ceilings import Ceilings
from pytest_mlx.bench.explain import with_profiles
from pytest_mlx.bench.failures import judged
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.timing import Timing, rounded, time_workload
from pytest_mlx.results.records import Result

UNEVALUATED = "the calls left work unevaluated, which these figures lack"


def measure(session: Benchmarking, benchmark: Benchmark) -> Result:
    """Measure it, judge it and each of its rates, and hand the results to the recorder."""
    _ = session.recorder.run  # its conditions are read before the device is busy
    timings = _Timings(benchmark, session.timing)
    result = _judge(session, benchmark, timings.timer(), _call_result)
    # A side of a paired run sends its rates with each turn.
    if benchmark.case and session.timing and not session.is_side:
        for name in benchmark.options.rates:
            case = benchmark.case.named(name)
            rate = replace(benchmark, id=case.id, case=case, rate_of=benchmark.id, work=Work())
            _judge(session, rate, timings.timer(name), _rate_result)
    return result


class _Timings:
    """A benchmark's timings, made when first asked for, so that its rates come from the same calls."""

    def __init__(self, benchmark: Benchmark, timed: bool) -> None:
        self._benchmark, self._rule = benchmark, benchmark.rule if timed else None
        self._made: list[Timing] = []

    def timer(self, rate: str | None = None) -> Callable[[], Timing]:
        """Return a function that gives the first timing, then the second, and so on."""
        positions = itertools.count()
        return lambda: self._at(next(positions)).of_rate(rate) if rate else self._at(next(positions))

    def _at(self, position: int) -> Timing:
        if position == len(self._made):
            workload = self._benchmark.workload
            memory = self._made[-1].memory if self._made else self._benchmark.memory
            if memory is None and self._benchmark.built_in:
                memory = kernel_memory(workload)
            self._made.append(time_workload(workload, self._rule, memory))
        return self._made[position]


def _judge(
    session: Benchmarking,
    benchmark: Benchmark,
    time: Callable[[], Timing],
    make_result: Callable[[Benchmarking, Benchmark, Timing], Result],
) -> Result:
    timing, verdict = session.judge(benchmark, time)
    result = make_result(session, benchmark, timing)
    if verdict and verdict.work and not benchmark.rate_of:
        result = replace(result, work=verdict.work.work)  # the one that was judged
    if not session.is_side:
        if benchmark.case and timing.samples and not benchmark.rate_of:
            result = with_profiles(result, verdict or Verdict(), session, benchmark)
        result = judged(result, verdict, benchmark, session.options.fail_on, session.recorder)
    if timing.unevaluated:
        result = replace(result, reason="; ".join(filter(None, [result.reason, UNEVALUATED])))
    session.recorder.hold(benchmark.item, benchmark.fixture, result)
    return result


def _common_result(session: Benchmarking, benchmark: Benchmark, timing: Timing) -> Result:
    case, built_in = benchmark.case, benchmark.built_in
    file, line = (None, None) if built_in else session.recorder.location(benchmark.item)
    result = Result(
        id=benchmark.id,
        seconds=None,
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
        tolerance=benchmark.options.tolerance,
    )
    if not timing.samples:
        return result
    return replace(
        result,
        seconds=timing.seconds,
        samples=timing.samples,
        rounds=len(timing.samples),
        calls_per_sample=timing.calls_per_sample,
        spread=rounded(timing.spread),
    )


def _rate_result(session: Benchmarking, benchmark: Benchmark, timing: Timing) -> Result:
    return replace(
        _common_result(session, benchmark, timing),
        rate_of=benchmark.rate_of,
        items=1,
        unit=benchmark.options.rate_unit,
        items_per_second=rounded(1 / timing.seconds),
    )


def _call_result(session: Benchmarking, benchmark: Benchmark, timing: Timing) -> Result:
    options, memory = benchmark.options, timing.memory
    items, unit = options.items or (None, None)
    result = replace(
        _common_result(session, benchmark, timing),
        bytes=options.bytes,
        flops=options.flops,
        tokens=options.tokens,
        items=items,
        unit=unit,
        peak_memory_bytes=memory.peak_bytes,
        input_memory_bytes=memory.input_bytes,
        retained_memory_bytes=memory.retained_bytes,
        cache_memory_bytes=memory.cache_bytes,
        leak_bytes_per_call=memory.leak_bytes,
        work=benchmark.work,
    )
    return _with_speeds(result, session, benchmark, timing) if timing.samples else result


def _with_speeds(result: Result, session: Benchmarking, benchmark: Benchmark, timing: Timing) -> Result:
    built_in, compared = benchmark.built_in, benchmark.comparison
    ceilings, peak_gbs = session.ceilings(benchmark.target), benchmark.peak.gbs if benchmark.peak else None
    rates = find_rates(timing.seconds, result.bytes, result.flops, result.tokens, peak_gbs)
    # The other built-in kernels are what the roofline is drawn from.
    under_roofs = (built_in is None or built_in.kind == "operator") and not session.is_side
    roofline = _roofline(benchmark, timing.seconds, rates, ceilings) if under_roofs else Roofline()
    uses_matmul = roofline.ceiling_gflops or (built_in and built_in.kind == "matmul")
    return replace(
        result,
        first_call_seconds=benchmark.first.seconds,
        warmup_seconds=rounded(timing.warmup_seconds),
        dispatch_seconds=None if session.is_side else ceilings.dispatch.call_seconds,
        items_per_second=rounded(result.items / timing.seconds) if result.items else None,
        **vars(rates),
        **vars(roofline),
        tf32=ceilings.tf32 if uses_matmul and benchmark.first.dtype == "float32" else None,
        speedup=compared.speedup if compared else None,
        speedup_low=compared.low if compared else None,
        speedup_high=compared.high if compared else None,
    )


def _roofline(benchmark: Benchmark, seconds: float, rates: Rates, ceilings: Ceilings) -> Roofline:
    gbs = ceilings.bandwidth_gbs() if rates.bandwidth_gbs else None
    gflops = ceilings.gflops(benchmark.first.dtype) if rates.gflops else None
    return find_roofline(seconds, rates, benchmark.first.operations, gbs, gflops, ceilings.dispatch)
