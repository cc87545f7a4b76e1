"""One benchmark, ready to be timed, and the interface of whatever gives it a verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import pytest

from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.case import Case
from pytest_mlx.bench.ceilings import Peak
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.comparison import Comparison
from pytest_mlx.measure.device import Target
from pytest_mlx.measure.memory import MemoryUse
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import Timing
from pytest_mlx.measure.workload import FirstCall, Workload


@dataclass(frozen=True)
class BuiltIn:
    """What only a benchmark of the built-in suite has."""

    kind: str
    name: str
    array_bytes: int | None
    floor: float | None  # the least share of the peak


@dataclass(frozen=True)
class Benchmark:
    id: str
    item: pytest.Item
    fixture: Any  # pytest-benchmark's
    target: Target
    workload: Workload  # its first call has been made
    first: FirstCall
    work: Work
    identity: dict[str, str]  # of the workload: when it changes, there is no baseline
    options: BenchmarkOptions
    rule: StoppingRule
    peak: Peak | None
    built_in: BuiltIn | None = None
    comparison: Comparison | None = None
    memory: MemoryUse | None = None  # if it was measured before the comparison's calls
    case: Case | None = None  # a user's benchmark has one
    rate_of: str | None = None  # set if this is a rate from the calls of the benchmark with that id


class Judge(Protocol):
    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, Verdict | None]:
        """Call `time` once or more. Return the timing that stands, and its verdict if it gets one.

        Under --mlx-count-only, a timing has memory figures and no samples.
        """
