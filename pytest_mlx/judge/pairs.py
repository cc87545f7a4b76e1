"""The interval for a change in time, from pairs of processes that were measured in turns.

It is the Tukey-McLaughlin interval for a trimmed mean, with alpha spending: each further pair gets a smaller
share of the allowed error, so the error rates hold however long one goes on looking.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from pytest_mlx.judge.verdicts import Side, classify
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Change
from pytest_mlx.student_t import t_quantile, trimmed_mean

MIN_PAIRS = 4  # the fewest that balance the order and give a usable spread
# The low end fails tests, so one run in 100 may fail falsely with ten benchmarks, whatever the noise.
LOW_ERROR = 0.001
# The high end passes them: a slowdown of twice the tolerance may be missed one time in 40.
HIGH_ERROR = 0.025
_LARGEST_LOG = 100


def compare_pairs(now: Side, base: Side, tolerance: float) -> Change | None:
    """Judge the median turn, which is steadier, unless the mean of all calls contradicts it."""
    if len(now) < MIN_PAIRS:
        return None
    median = paired_interval(log_ratios(now, base, "median"), tolerance)
    mean = paired_interval(log_ratios(now, base, "mean"), tolerance)
    if _overrules(mean, median):
        change = replace(mean, statistic="mean", median=median.estimate)
        seconds = statistics.fmean(map(_mean_seconds, now))
    else:
        change = replace(median, statistic="median")
        seconds = statistics.median(sample for one in now for sample in one.samples)
    # The machine's speed wanders, so the base's time is given at the speed at which the change's was taken.
    return replace(
        change,
        seconds=seconds,
        baseline_seconds=seconds / (1 + change.estimate),
        baseline_commit=base[0].commit,
    )


def log_ratios(now: Side, base: Side, statistic: str | None) -> list[float]:
    """Return each pair's ratio of the change's time to the base's."""
    ratios = []
    for after, before in zip(now, base, strict=False):
        if statistic == "mean":
            ratios.append(math.log(_mean_seconds(after) / _mean_seconds(before)))
        else:
            rounds = zip(after.samples, before.samples, strict=False)
            ratios.append(statistics.median(math.log(new / old) for new, old in rounds))
    return ratios


def paired_interval(ratios: Sequence[float], tolerance: float) -> Change:
    """Return the change and its interval, given at least MIN_PAIRS logarithms of one time over the other."""
    pairs = len(ratios)
    mean, error, degrees = trimmed_mean(ratios, (pairs - MIN_PAIRS) // 4)  # a busy machine gives long tails
    share = MIN_PAIRS / (pairs * (pairs + 1))  # from MIN_PAIRS on, these add up to 1
    below, above = (error * t_quantile(1 - rate * share, degrees) for rate in (LOW_ERROR, HIGH_ERROR))
    estimate, low, high = (math.expm1(min(one, _LARGEST_LOG)) for one in (mean, mean - below, mean + above))
    return Change(estimate, low, high, tolerance, baseline_seconds=1, baseline_runs=pairs, paired=True)


def _mean_seconds(one: Measurement) -> float:
    """Of all calls, for a periodic cost can fall on those that refill the caches."""
    return (sum(one.samples) * one.calls + sum(one.refills)) / (
        len(one.samples) * one.calls + len(one.refills)
    )


def _overrules(mean: Change, median: Change) -> bool:
    """The median drops a cost that falls on few calls."""
    verdict, tolerance = classify(median), median.tolerance
    if verdict == "slower" or 1 + mean.estimate <= (1 + median.estimate) * (1 + tolerance):
        return False
    # "same" stands for a slowdown of less than twice the tolerance.
    claimed = {"faster": -tolerance, "same": 2 * tolerance}.get(verdict, math.inf)
    return mean.estimate > claimed or classify(mean) == "slower"
