"""Judging a benchmark against the history, and measuring it again before that fails its test."""

import functools
from collections.abc import Callable
from dataclasses import replace

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.judge.baseline import Saved
from pytest_mlx.measure.kernel import kernel_memory
from pytest_mlx.measure.memory import clear_caches, measure_memory
from pytest_mlx.measure.workload import now as clock
from pytest_mlx.options import Options
from pytest_mlx.profiling.functions import slowest_functions
from pytest_mlx.results.history import History, open_history
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import TIMES, Result

_MEASUREMENTS = 3  # that must all fail before a test does
# In units of --benchmark-max-time. A neighbour's burst of work commonly lasts a few seconds.
_RETRY_BUDGETS = 6


class HistoryJudge:
    def __init__(self, options: Options, recorder: Recorder) -> None:
        self._options, self._recorder = options, recorder

    @functools.cached_property
    def history(self) -> History:
        return open_history(self._options.history, self._recorder.run, self._recorder.warn)

    def __call__(self, benchmark: Benchmark) -> list[Result]:
        options, history, now = self._options, self.history, benchmark.measure()
        saved = Saved(history.past, history.acceptances, now, self._recorder.run, options.tolerance)

        def fails(measured: Measurement, *metrics: str) -> bool:
            findings = (one for result in saved.results(measured, options.fail_on) for one in result.findings)
            return any(finding.is_regression and finding.metric in metrics for finding in findings)

        retry_seconds = _RETRY_BUDGETS * pytest_benchmark.limits(benchmark.fixture).max_time
        memory = now.memory
        now = measure_until_settled(
            now, lambda: benchmark.measure(memory), lambda one: fails(one, *TIMES), retry_seconds
        )
        # State that was growing has moved on. And max_memory limits the highest peak, which must stand.
        if memory and not memory.growth_bytes and benchmark.options.max_memory is None:
            for _ in range(_MEASUREMENTS - 1):
                if fails(now, "peak_memory"):
                    now = _with_lower_peak(now, benchmark)
        if benchmark.case and now.samples:
            is_slower = fails(now, "time")
            if is_slower or options.save:  # a saved profile of Python explains a later slowdown
                now = replace(now, functions=slowest_functions(benchmark.workload, 2 if is_slower else 1))
        return saved.results(now, options.fail_on)


def measure_until_settled(
    best: Measurement,
    measure: Callable[[], Measurement],
    fails: Callable[[Measurement], bool],
    retry_seconds: float,
) -> Measurement:
    """Measure until the fastest times pass or the time is up. Noise passes; a regression does not."""
    count, deadline = 1, clock() + retry_seconds
    while fails(best) and (count < _MEASUREMENTS or clock() < deadline):
        again = measure()
        rates = {name: min(samples, again.rates[name], key=min) for name, samples in best.rates.items()}
        best = replace(min(best, again, key=lambda one: min(one.samples)), rates=rates)
        count += 1
    return best


def _with_lower_peak(now: Measurement, benchmark: Benchmark) -> Measurement:
    assert now.memory is not None
    clear_caches()
    again = (kernel_memory if benchmark.built_in else measure_memory)(benchmark.workload)
    excess = max(0, now.memory.peak_bytes - again.peak_bytes)
    total = now.memory.total_bytes and now.memory.total_bytes - excess
    return replace(
        now, memory=replace(now.memory, peak_bytes=now.memory.peak_bytes - excess, total_bytes=total)
    )
