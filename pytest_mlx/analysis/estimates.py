"""How much a figure has changed from earlier runs, and how sure that is. Values are natural logarithms."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_mlx.analysis.baseline import centre

FEW_RUNS = 3
# A handful of runs can agree by luck, so their spread is pooled with an assumed one, weighted as 4 more runs.
_ASSUMED_RUNS = 4
_ASSUMED_SPREAD = 0.01
_ASSUMED_SPREAD_OF_FEW = 0.02
# Until the history tells, a workload is taken to follow its control's slowdown to within this share.
_ASSUMED_MISMATCH = 0.15
_CENTRE_VARIANCE = 1.15  # of the Hodges-Lehmann estimate, over a mean's
_MIDDLE_OF_THREE_VARIANCE = 0.45  # over a single measurement's
_MAD_TO_SIGMA = 1.4826
_ONE_SIDED_ERROR_RATE = 0.025


@dataclass(frozen=True)
class Point:
    """One run. With a control, `value` is the ratio to it and `machine` is the control's own time."""

    value: float
    error: float = 0.0  # the standard error within the run
    machine: float = 0.0
    response: tuple[float, ...] = (0.0, 0.0)  # how `machine` and `value` moved together within the run


@dataclass(frozen=True)
class Estimate:
    change: float
    margin: float  # half the interval
    run_spread: float  # the standard deviation between runs
    anchored: bool  # whether the anchor, rather than the recent runs, set the level

    def rose(self, threshold: float) -> bool:
        return self.change > threshold and self.change > self.margin

    def fell(self, threshold: float) -> bool:
        return -self.change > threshold and -self.change > self.margin


def estimate_change(
    now: Point,
    earlier: Sequence[Point],
    anchor: Point | None = None,
    benchmarks: int = 1,
    middle_of_three: bool = False,
) -> Estimate:
    """The interval is 95% for all of a run's benchmarks together (Bonferroni)."""
    from scipy.special import stdtrit

    least = _ASSUMED_SPREAD if len(earlier) >= FEW_RUNS else _ASSUMED_SPREAD_OF_FEW
    usual_error = statistics.median(point.error for point in earlier)
    assumed = max(least, usual_error)
    slope, slope_variance, residuals, spent = _fit(earlier, now.response, assumed)
    degrees = _ASSUMED_RUNS + len(residuals) - spent
    variance = (_ASSUMED_RUNS * assumed**2 + sum(one**2 for one in residuals) / 2) / degrees

    machine = statistics.fmean(point.machine for point in earlier)
    level = centre([point.value + slope * (now.machine - point.machine) for point in earlier])
    anchored = False
    if anchor and (anchor_level := anchor.value + slope * (now.machine - anchor.machine)) < level - 1e-9:
        level, machine, anchored = anchor_level, anchor.machine, True

    own_variance = max(variance, now.error**2)
    if middle_of_three:  # measuring again averages out a measurement's own error, and nothing else
        own_variance -= (1 - _MIDDLE_OF_THREE_VARIANCE) * min(usual_error, now.error) ** 2
    error = math.sqrt(
        own_variance
        + _CENTRE_VARIANCE * variance / len(earlier)
        + slope_variance * (now.machine - machine) ** 2
    )
    quantile = float(stdtrit(degrees, 1 - _ONE_SIDED_ERROR_RATE / benchmarks))
    return Estimate(now.value - level, quantile * error, math.sqrt(variance), anchored)


def _fit(
    points: Sequence[Point], response: tuple[float, ...], assumed_spread: float
) -> tuple[float, float, list[float], float]:
    """A ridge regression of the value on the machine's speed.

    Returns the slope, its variance, the residuals, and the degrees of freedom that it took from them.
    It works on the differences between successive runs, clipped, so that a step or a stray run is not
    taken for noise; and on the differences within each run, the present one included.
    """
    pairs = list(itertools.pairwise(points))
    moves = [after.machine - before.machine for before, after in pairs]
    steps = [after.value - before.value for before, after in pairs]
    if steps:
        limit = 3 * max(_MAD_TO_SIGMA * statistics.median_low(map(abs, steps)), math.sqrt(2) * assumed_spread)
        steps = [max(-limit, min(limit, step)) for step in steps]
    ridge = 2 * (assumed_spread / _ASSUMED_MISMATCH) ** 2
    evidence = [*zip(moves, steps, strict=True), *(point.response for point in points), response]
    weight = ridge + sum(move**2 for move, _ in evidence)
    slope = sum(move * step for move, step in evidence) / weight
    residuals = [step - slope * move for move, step in zip(moves, steps, strict=True)]
    return slope, _ASSUMED_MISMATCH**2 * ridge / weight, residuals, sum(move**2 for move in moves) / weight
