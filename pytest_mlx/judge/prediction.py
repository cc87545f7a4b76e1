"""How far the next run of unchanged code may lie from the earlier ones: Student's t prediction interval.

Times are natural logarithms. A few runs can agree by luck, so their variance is pooled with an assumed one
(the usual conjugate prior), and is never taken to be less.
"""

import math
import statistics
from collections.abc import Sequence

from pytest_mlx.student_t import t_quantile

# For each benchmark alone, so that no verdict depends on how many others ran.
CONFIDENCE = 0.99
# The weight of the assumed noise. Four degrees of freedom are about the fewest with a usable t quantile.
ASSUMED_RUNS = 4
# A quiet machine repeats its fastest round to within 1%; this leaves some room for heat.
BARE_METAL_NOISE = 0.015
# A VM that shares its cores has two speeds, commonly 1.6 times apart: three of these deviations.
VIRTUAL_NOISE = 0.16
# Such a VM can hold one of its speeds for five runs in a row, so it takes twice that to show a steady one.
RUNS_TO_TRUST_A_VM = 10
# No two slow spells are quite equal.
SLOW_SPELL_ROOM = 1.1


def assumed_noise(virtual: bool | None, scatters: Sequence[float]) -> float:
    """Return the standard deviation to assume between runs, given how far each one's rounds were apart."""
    if virtual is False:
        return BARE_METAL_NOISE
    if virtual and len(scatters) < RUNS_TO_TRUST_A_VM:
        return VIRTUAL_NOISE
    # What slowed some rounds of one run can slow all rounds of another. A range spans two deviations.
    return min(VIRTUAL_NOISE, max(BARE_METAL_NOISE, max(scatters) / 2))


def margin(times: Sequence[float], noise: float) -> float:
    """Return half the width of the interval. `times` has the oldest first."""
    ordered = sorted(times)
    if len(ordered) > 2:
        ordered[0] = ordered[1]  # one lucky run says nothing of how slow the next may be
    mean = statistics.fmean(ordered)
    degrees = ASSUMED_RUNS + len(ordered) - 1
    variance = (ASSUMED_RUNS * noise**2 + sum((one - mean) ** 2 for one in ordered)) / degrees
    deviation = max(noise, math.sqrt(variance))
    student = t_quantile((1 + CONFIDENCE) / 2, degrees) * deviation * math.sqrt(1 + 1 / len(ordered))
    # Rare slow spells barely raise a variance, yet one that came and went can come again.
    usual = statistics.median_high(times)
    spells = (one - max(usual, min(times[index:])) for index, one in enumerate(times))
    return max(student, SLOW_SPELL_ROOM * max(spells))
