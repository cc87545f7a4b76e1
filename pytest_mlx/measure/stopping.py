"""When timings have settled, and when there are enough of them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_IQR_PER_SIGMA = 1.349
_MEDIAN_ERROR_FACTOR = math.sqrt(math.pi / 2)  # a median's standard error, over a mean's


@dataclass(frozen=True)
class StoppingRule:
    max_seconds: float = 1.0
    min_rounds: int = 5
    round_seconds: float = 0.004  # shorter calls are batched, so that max_rounds last half a second
    precision: float = 0.004  # the median's standard error, as a fraction
    precise_after_rounds: int = 20  # a few rounds can agree by chance
    max_rounds: float = 120
    min_warmup_seconds: float = 0.0  # times can rest on a plateau before they fall again

    def done(self, samples: Sequence[float], elapsed_seconds: float) -> bool:
        if len(samples) < max(1, self.min_rounds):
            return False
        if elapsed_seconds >= self.max_seconds or len(samples) >= self.max_rounds:
            return True
        # A shared machine is just as steady in a slow spell, so a precise median is no reason to stop early.
        if len(samples) < self.precise_after_rounds or elapsed_seconds < self.max_seconds / 2:
            return False
        return _median_error(samples) <= self.precision

    def warm(self, samples: Sequence[float], elapsed_seconds: float) -> bool:
        """Warm once the last three rounds are no faster than the three before them."""
        if elapsed_seconds < self.min_warmup_seconds:
            return False
        if elapsed_seconds >= self.max_seconds / 4:
            return True
        return len(samples) >= 6 and min(samples[-3:]) >= 0.98 * min(samples[-6:-3])


def relative_spread(samples: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    if len(samples) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / 2 / middle


def _median_error(samples: Sequence[float]) -> float:
    """Return the standard error of the median, as a fraction."""
    deviation = 2 * relative_spread(samples) / _IQR_PER_SIGMA
    return _MEDIAN_ERROR_FACTOR * deviation / math.sqrt(len(samples))


def rounded(value: float) -> float:
    """Six digits keep stored files small, and are far finer than any timing."""
    return float(f"{value:.6g}")
