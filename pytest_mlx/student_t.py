"""Quantiles of Student's t distribution. SciPy would add 200 MB to every install for this one function."""

import functools
import math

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
