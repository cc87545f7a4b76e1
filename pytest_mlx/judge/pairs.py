"""The interval for a change in time, from pairs of processes that were measured in turns.

It is the Tukey-McLaughlin interval for a trimmed mean, with alpha spending: each further pair gets a smaller
share of the allowed error, so the error rates hold however long one goes on looking.
"""

import math
import statistics
from collections.abc import Sequence

from pytest_mlx.judge.verdicts import Interval, classify
from pytest_mlx.student_t import t_quantile

MIN_PAIRS = 4  # the fewest that balance the order and give a usable spread
# The low end fails tests, so one run in 100 may fail falsely with ten benchmarks, whatever the noise.
LOW_ERROR = 0.001
# The high end passes them: a slowdown of twice the tolerance may be missed one time in 40.
HIGH_ERROR = 0.025
# A count or a memory figure has no noise unless it depends on random data. Where the sides' figures differ,
# so many processes of each side must agree. A long call is spared one.
PROCESSES_TO_AGREE, PROCESSES_TO_AGREE_IF_LONG = 3, 2
# If a side's own differ, by chance all of one side's lie above all of the other's once in 12,870 at most.
MOST_PROCESSES = 8


def paired_interval(log_ratios: Sequence[float]) -> Interval:
    """Return the change and its interval, given at least MIN_PAIRS logarithms of one time over the other."""
    pairs, ordered = len(log_ratios), sorted(log_ratios)
    trim = (pairs - MIN_PAIRS) // 4  # a busy machine gives long tails
    kept = ordered[trim : pairs - trim]
    winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
    squares = statistics.variance(winsorized) * (pairs - 1)
    mean, error = statistics.fmean(kept), math.sqrt(squares / (len(kept) * (len(kept) - 1)))

    share = MIN_PAIRS / (pairs * (pairs + 1))  # from MIN_PAIRS on, these add up to 1
    below, above = (error * t_quantile(1 - rate * share, len(kept) - 1) for rate in (LOW_ERROR, HIGH_ERROR))
    return Interval.from_logs(mean, mean - below, mean + above)


def total_overrules(median: Interval, total: Interval, tolerance: float) -> bool:
    """Return whether to judge the total time of all calls, and not the median turn.

    The median is steadier, but drops a cost that falls on few calls. The total counts where it contradicts
    what the median would claim.
    """
    verdict = classify(median, tolerance)
    if verdict == "slower" or 1 + total.estimate <= (1 + median.estimate) * (1 + tolerance):
        return False
    # "same" stands for a slowdown of less than twice the tolerance.
    claimed = {"faster": -tolerance, "same": 2 * tolerance}.get(verdict, math.inf)
    return total.estimate > claimed or classify(total, tolerance) == "slower"


def nearest(change: Sequence[int | None], base: Sequence[int | None]) -> tuple[int | None, int | None]:
    """Return the points of two ranges of figures that are nearest each other; equal ones if they overlap."""
    now, before = ([figure for figure in side if figure is not None] for side in (change, base))
    if not (now and before):
        return None, None
    point = min(max(min(before), min(now)), max(now))
    return point, min(max(point, min(before)), max(before))
