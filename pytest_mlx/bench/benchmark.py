"""One benchmark, ready to be timed, and the interface of whatever gives it a verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.case import Case
from pytest_mlx.judge.limits import Peak
from pytest_mlx.measure.comparison import Comparison
from pytest_mlx.measure.device import Target
from pytest_mlx.measure.memory_use import MemoryUse
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import time_workload
from pytest_mlx.measure.workload import FirstCall, Workload
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Result


@dataclass(frozen=True)
class BuiltIn:
    """What only a benchmark of the built-in suite has."""

    kind: str
    name: str
    array_bytes: int | None
    floor: float | None  # the least share of the peak


@dataclass(frozen=True)
class Benchmark:
    counted: Measurement  # all that is known before it is timed
    item: pytest.Item
    fixture: Any  # pytest-benchmark's
    target: Target
    workload: Workload  # its first call has been made
    first: FirstCall
    options: BenchmarkOptions
    rule: StoppingRule | None  # None if nothing is timed
    peak: Peak | None
    built_in: BuiltIn | None = None
    comparison: Comparison | None = None
    case: Case | None = None  # a user's benchmark has one

    def measure(self, memory: MemoryUse | None = None) -> Measurement:
        """Time it, and measure its memory unless that is known."""
        timing = time_workload(self.workload, self.rule, memory or self.counted.memory)
        return replace(
            self.counted,
            samples=timing.samples,
            rates=timing.rates,
            calls=timing.calls_per_sample,
            warmup_seconds=timing.warmup_seconds,
            memory=timing.memory,
            unevaluated=timing.unevaluated,
        )


# It measures as often as is needed, and returns the benchmark's row and those of its rates, with findings.
Judge = Callable[[Benchmark], list[Result]]
