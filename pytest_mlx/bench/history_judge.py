"""Judging a benchmark against the history, and measuring it again before that fails its test."""

import functools
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from pytest_mlx.analysis.baseline import find_baseline
from pytest_mlx.analysis.history_verdict import fastest_seconds, judge
from pytest_mlx.analysis.verdicts import Verdict
from pytest_mlx.analysis.work import against_history
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.failures import fails_on_time
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.measure.timing import Timing
from pytest_mlx.options import Options
from pytest_mlx.results.history import History, open_history

_LEAST_MEASUREMENTS = 3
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
        past = self.history.past(benchmark.id, benchmark.target.name, benchmark.identity)
        baseline = find_baseline(past, [one for one in self.history.acceptances if one.covers(benchmark.id)])
        own = benchmark.options.tolerance
        tolerance = options.tolerance if own is None else own
        work = against_history(benchmark.work, benchmark.target.name, run, baseline.runs, tolerance)
        return measure_until_settled(
            time,
            lambda timing: replace(judge(timing, run, baseline, tolerance), work=work),
            lambda verdict: fails_on_time(verdict, options.fail_on, run.hardware),
            _RETRY_BUDGETS * pytest_benchmark.limits(benchmark.fixture).max_time,
        )


def measure_until_settled(
    time: Callable[[], Timing],
    verdict_of: Callable[[Timing], Verdict],
    fails: Callable[[Verdict], bool],
    retry_seconds: float,
) -> tuple[Timing, Verdict]:
    """Measure until the fastest timing passes or the time is up. Noise passes; a regression does not."""
    best, count = time(), 1
    deadline = perf_counter() + retry_seconds
    while fails(verdict := verdict_of(best)) and (count < _LEAST_MEASUREMENTS or perf_counter() < deadline):
        best, count = min(best, time(), key=fastest_seconds), count + 1
    return best, verdict
