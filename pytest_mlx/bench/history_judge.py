"""Judging a benchmark against the history, and measuring it again before that fails its test."""

import functools
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from pytest_mlx.judge.baseline import find_baseline
from pytest_mlx.judge.history_verdict import judge
from pytest_mlx.judge.memory import MemoryFigures
from pytest_mlx.judge.reasons import TIME_REASONS, Reason, reasons_to_fail
from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.failures import verdict_gates
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.memory import MemoryUse, clear_caches, measure_memory
from pytest_mlx.measure.timing import Timing
from pytest_mlx.options import Options
from pytest_mlx.report.verdict_text import with_verdict
from pytest_mlx.results.history import History, open_history
from pytest_mlx.results.records import Result

_MEASUREMENTS = 3  # that must all fail before a test does
# In units of --benchmark-max-time. A neighbour's burst of work commonly lasts a few seconds.
_RETRY_BUDGETS = 6


class HistoryJudge:
    def __init__(self, options: Options, recorder: Recorder) -> None:
        self._options, self._recorder = options, recorder

    @functools.cached_property
    def history(self) -> History:
        return open_history(self._options.history, self._recorder.run, self._recorder.warn)

    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, Verdict]:
        options, run = self._options, self._recorder.run
        baseline = find_baseline(
            self.history.past(benchmark.id, benchmark.target.name, benchmark.identity),
            [acceptance for acceptance in self.history.acceptances if acceptance.covers(benchmark.id)],
            with_times=not options.count_only,
        )
        own = benchmark.options.tolerance
        tolerance = options.tolerance if own is None else own

        def verdict_of(timing: Timing) -> Verdict:
            return judge(_figures(benchmark, timing), run, baseline, tolerance)

        def reasons(timing: Timing) -> list[Reason]:
            verdict = verdict_of(timing)
            gates = verdict_gates(verdict, options.fail_on, run)
            result = with_verdict(_figures(benchmark, timing), verdict, run)
            return reasons_to_fail(result, gates._replace(max_memory=benchmark.options.max_memory))

        timing = measure_until_settled(
            time,
            lambda timing: not TIME_REASONS.isdisjoint(reasons(timing)),
            _RETRY_BUDGETS * pytest_benchmark.limits(benchmark.fixture).max_time,
        )
        # State that was growing has moved on, and later calls are no longer like the baseline's.
        for _ in range(0 if timing.memory.growth_bytes else _MEASUREMENTS - 1):
            # max_memory limits the highest peak, which a lower one must not replace.
            if Reason.MORE_MEMORY not in (found := reasons(timing)) or Reason.OVER_MAX_MEMORY in found:
                break
            timing = replace(timing, memory=_least_memory(benchmark, timing.memory))
        return timing, verdict_of(timing)


def measure_until_settled(
    time: Callable[[], Timing], fails: Callable[[Timing], bool], retry_seconds: float
) -> Timing:
    """Measure until the fastest timing passes or the time is up. Noise passes; a regression does not."""
    best, count = time(), 1
    deadline = perf_counter() + retry_seconds
    while fails(best) and (count < _MEASUREMENTS or perf_counter() < deadline):
        best, count = min(best, time(), key=lambda timing: min(timing.samples)), count + 1
    return best


def _least_memory(benchmark: Benchmark, earlier: MemoryUse) -> MemoryUse:
    """Measure again, and keep the smaller of each figure."""
    clear_caches()
    measure = kernel_memory if benchmark.built_in else measure_memory
    least = MemoryFigures.of(earlier).least(MemoryFigures.of(measure(benchmark.workload)))
    return replace(
        earlier, peak_bytes=least.peak or 0, input_bytes=least.input, retained_bytes=least.retained
    )


def _figures(benchmark: Benchmark, timing: Timing) -> Result:
    """Return as much of the result as a verdict needs."""
    seconds = timing.seconds if timing.samples else None
    result = Result(benchmark.id, seconds, benchmark.target.name, samples=timing.samples)
    if benchmark.rate_of:
        return result
    memory = MemoryFigures.of(timing.memory)
    return replace(
        result,
        work=benchmark.work,
        peak_memory_bytes=memory.peak,
        input_memory_bytes=memory.input,
        retained_memory_bytes=memory.retained,
    )
