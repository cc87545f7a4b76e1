"""What a verdict is, and what each one means, whichever evidence it comes from."""

import math
from dataclasses import dataclass

from pytest_mlx.judge.differences import Difference
from pytest_mlx.judge.memory import MemoryChange
from pytest_mlx.judge.work import WorkChange
from pytest_mlx.profiling.profile import FunctionTime, Profile
from pytest_mlx.results.records import Against, Anchor

_LARGEST_LOG = 100


@dataclass(frozen=True)
class Interval:
    """A change and its uncertainty, in fractions of time: 0.1 is 10% slower."""

    estimate: float
    low: float
    high: float

    @classmethod
    def from_logs(cls, estimate: float, low: float, high: float) -> "Interval":
        return cls(*(math.expm1(min(one, _LARGEST_LOG)) for one in (estimate, low, high)))


@dataclass(frozen=True)
class TimeChange:
    """Two times, and what can be said of their ratio."""

    seconds: float
    baseline_seconds: float
    statistic: str  # what the two times are: "fastest" rounds or "median" ones
    interval: Interval
    tolerance: float
    baseline_runs: int
    baseline_commit: str | None = None
    versions: tuple[Difference, ...] = ()
    conditions: tuple[Difference, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """Time, memory and counted work against a baseline."""

    change: TimeChange | None = None  # None when there is no baseline
    memory: MemoryChange | None = None
    work: WorkChange | None = None
    timed: bool = True  # False if the benchmark was only counted
    against: Against | None = None  # set if the baseline is the other side of a paired run
    reason: str | None = None  # what a reader must know beside that comparison
    baseline_functions: tuple[FunctionTime, ...] | None = None  # its Python profile, to explain a slowdown
    # This side's profiles, if a paired run has made them.
    functions: tuple[FunctionTime, ...] | None = None
    profile: Profile | None = None
    # The rest comes only from a history.
    unresolved_runs: int = 0  # inconclusive and over the tolerance, in a row, this one included
    other_method: bool = False  # its saved runs were measured or counted in another way, so it starts anew
    anchor: Anchor | None = None
    acceptances: tuple[str, ...] = ()
    accepted_reason: str | None = None

    @property
    def time(self) -> str | None:
        if not self.timed:
            return None
        return classify(self.change.interval, self.change.tolerance) if self.change else "new"


def classify(interval: Interval, tolerance: float) -> str:
    """Return "slower", "faster", "same" or "inconclusive"."""
    if interval.estimate > tolerance and interval.low > 0:
        return "slower"
    if interval.estimate < -tolerance and interval.high < 0:
        return "faster"
    if abs(interval.estimate) <= tolerance and interval.high < 2 * tolerance:
        return "same"
    return "inconclusive"
