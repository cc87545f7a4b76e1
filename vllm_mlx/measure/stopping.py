"""When timings have settled, and when there are enough of them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

_IQR_PER_SIGMA = 1.349
MEDIAN_ERROR_FACTOR = math.sqrt(math.pi / 2)  # a median's standard error, over a mean's


@dataclass(frozen=True)
class StoppingRule:
    max_seconds: float = 1.0
    min_rounds: int = 5
    round_seconds: float = 0.001  # shorter calls are batched
    precision: float = 0.004  # the median's standard error, as a fraction
    # A few rounds can agree by chance, and a quiet moment says little of the next.
    precise_after_rounds: int = 20
    precise_after_seconds: float = 0.1
    max_rounds: int = 120
    # A drifting machine never gives precise times, but its ratios to a control workload do settle.
    ratio_precision: float = 0.01
    ratio_after_rounds: int = 50

    def done(
        self, samples: Sequence[float], elapsed_seconds: float, ratios: Iterable[Sequence[float]] = ()
    ) -> bool:
        if len(samples) < max(1, self.min_rounds):
            return False
        if elapsed_seconds >= self.max_seconds or len(samples) >= self.max_rounds:
            return True
        if len(samples) < self.precise_after_rounds or elapsed_seconds < self.precise_after_seconds:
            return False
        if _error_of(samples) <= self.precision:
            return True
        enough = len(samples) >= self.ratio_after_rounds
        return enough and any(_error_of(series) <= self.ratio_precision for series in ratios)

    def shared_by(self, parts: int) -> "StoppingRule":
        """The rule for each of several stretches that together make one measurement."""
        return replace(
            self,
            max_seconds=self.max_seconds / parts,
            min_rounds=math.ceil(self.min_rounds / parts),
            max_rounds=self.max_rounds // parts,
            precise_after_rounds=self.precise_after_rounds // 2,
            precise_after_seconds=self.precise_after_seconds / parts,
        )

    def warm(self, samples: Sequence[float], elapsed_seconds: float) -> bool:
        """Warm once the last three rounds are no faster than the three before them."""
        if elapsed_seconds >= self.max_seconds / 4:
            return True
        return len(samples) >= 6 and min(samples[-3:]) >= 0.98 * min(samples[-6:-3])


def relative_spread(samples: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    if len(samples) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / 2 / middle


def _error_of(samples: Sequence[float]) -> float:
    return standard_error(relative_spread(samples), len(samples))


def standard_deviation(spread: float) -> float:
    """Of normal samples with that relative spread, as a fraction."""
    return 2 * spread / _IQR_PER_SIGMA


def standard_error(spread: float, count: int) -> float:
    """Of the median of `count` samples with that relative spread, as a fraction."""
    return MEDIAN_ERROR_FACTOR * standard_deviation(spread) / math.sqrt(count)
