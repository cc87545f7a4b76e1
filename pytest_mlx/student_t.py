"""Student's t quantiles and a trimmed mean. SciPy would add 200 MB to every install for these two."""

import functools
import math
import statistics
from collections.abc import Sequence

_BISECTIONS = 60


@functools.cache
def t_quantile(probability: float, degrees: int) -> float:
    """Return the value that a t variable with these degrees of freedom stays below with this probability."""
    if not 0 < probability < 1 or degrees < 1:
        raise ValueError(f"no t quantile for a probability of {probability} and {degrees} degrees of freedom")
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTIONS):
        angle = (low + high) / 2
        low, high = (
            (angle, high) if _central_mass(angle, degrees) < abs(2 * probability - 1) else (low, angle)
        )
    return math.copysign(math.sqrt(degrees) * math.tan(low), probability - 0.5)


def _central_mass(angle: float, degrees: int) -> float:
    """P(|T| < sqrt(degrees) * tan(angle)), which for whole degrees is a finite series in the cosine."""
    odd, cosine = degrees % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def trimmed_mean(values: Sequence[float], trim: int) -> tuple[float, float, int]:
    """Return the mean without `trim` values at each end, its Tukey-McLaughlin error, and the degrees."""
    kept = sorted(values)[trim : len(values) - trim]
    winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
    squares = statistics.variance(winsorized) * (len(values) - 1)
    return statistics.fmean(kept), math.sqrt(squares / (len(kept) * (len(kept) - 1))), len(kept) - 1
