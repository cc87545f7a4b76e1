"""Student's t quantiles and a trimmed mean. SciPy would add 200 MB to every install for these two."""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

_STEPS = 2**19


@functools.cache
def t_quantile(probability: float, degrees: int) -> float:
    """Return the value that a t variable with these degrees of freedom stays below with this probability."""
    if not 0 < probability < 1 or degrees < 1:
        raise ValueError(f"no t quantile for a probability of {probability} and {degrees} degrees of freedom")
    # With t = sqrt(degrees) * tan(angle), the angle's density is a power of its cosine: sum that from 0 up.
    angles, step = np.linspace(0, math.pi / 2, _STEPS, retstep=True)
    density = np.cos(angles + step / 2) ** (degrees - 1)
    mass = density.cumsum() - density
    angle = np.interp(abs(2 * probability - 1) * mass[-1], mass, angles)
    return math.copysign(math.sqrt(degrees) * math.tan(angle), probability - 0.5)


def trimmed_mean(values: Sequence[float], trim: int) -> tuple[float, float, int]:
    """Return the mean without `trim` values at each end, its Tukey-McLaughlin error, and the degrees."""
    kept = sorted(values)[trim : len(values) - trim]
    winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
    squares = statistics.variance(winsorized) * (len(values) - 1)
    return statistics.fmean(kept), math.sqrt(squares / (len(kept) * (len(kept) - 1))), len(kept) - 1
