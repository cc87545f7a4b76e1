"""How far the next run of unchanged code may lie from the earlier ones: Student's t prediction interval.

Times are natural logarithms. A few runs can agree by luck, so their variance is pooled with an assumed one
(the usual conjugate prior), and is never taken to be less.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from pytest_mlx.judge.verdicts import Side
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Anchor, Change
from pytest_mlx.student_t import t_quantile

RECENT_RUNS = 20
ANCHOR_RUNS = 10
_RUNS_OF_AN_IMPROVEMENT = 5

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


def compare_saved(virtual: bool | None, now: Side, base: Side, tolerance: float) -> Change:
    """Compare the fastest round with those of the saved runs. Noise only adds time, so it varies least."""
    statistic = "fastest"
    # pytest-benchmark's files may have only the median.
    if any(len(one.samples) == 1 for one in (*now, *base)):
        statistic = "median"
        now, base = ([_median_only(one) for one in side] for side in (now, base))
    runs, anchor = time_anchor(base, tolerance)
    recent = runs[-RECENT_RUNS:]
    times = [min(one.samples) for one in recent]
    level, commit = statistics.median_high(times), recent[-1].commit
    if anchor.seconds and anchor.seconds < level:
        level, commit = anchor.seconds, anchor.commit

    noise = assumed_noise(virtual, [_scatter(one.samples) for one in recent])
    half_width = margin([math.log(time) for time in times], noise)
    seconds = min(now[0].samples)
    estimate, low, high = (seconds / level * math.exp(shift) - 1 for shift in (0, -half_width, half_width))
    return Change(
        estimate, low, high, tolerance, level, len(recent), commit, seconds=seconds, statistic=statistic
    )


def time_anchor(base: Side, tolerance: float) -> tuple[Side, Anchor]:
    """Return the runs since the last improvement, and the time that they are held to."""
    start = _last_improvement([min(one.samples) for one in base], tolerance)
    stored = base[-1].anchor
    if stored and stored.seconds and not start:
        return base, Anchor(stored.seconds, commit=stored.commit)
    first = base[start:][:ANCHOR_RUNS]
    seconds = statistics.median_high(min(one.samples) for one in first)
    return base[start:], Anchor(seconds, commit=first[-1].commit)


def _median_only(one: Measurement) -> Measurement:
    return replace(one, samples=(statistics.median(one.samples),), anchor=None)


def _last_improvement(times: Sequence[float], tolerance: float) -> int:
    """Return where a faster level began, or 0. Taken for noise, the step would hide a return to the old."""
    span = _RUNS_OF_AN_IMPROVEMENT
    for start in range(len(times) - span, span - 1, -1):
        if max(times[start:]) * (1 + tolerance) < min(times[start - span : start]):
            return start
    return 0


def _scatter(samples: Sequence[float]) -> float:
    """Return how far nine in ten rounds were from the fastest, as a logarithm."""
    ordered = sorted(samples)
    return math.log(ordered[int(0.9 * (len(ordered) - 1))] / ordered[0])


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
