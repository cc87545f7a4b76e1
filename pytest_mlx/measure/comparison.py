"""A against B, interleaved so that whatever the machine does, it does to both."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_mlx.measure.memory import MemoryUse, clear_caches
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import warm_up
from pytest_mlx.measure.workload import Workload, now
from pytest_mlx.student_t import t_quantile

_TRIMMED_SHARE = 0.2
_MIN_BLOCKS = 5
_WANTED_HALF_WIDTH = 0.02
_MAX_EXTENSIONS = 3


@dataclass(frozen=True)
class Comparison:
    """How many times as fast as the baseline the candidate is, with the 95% confidence interval."""

    speedup: float
    low: float
    high: float


def estimate_speedup(log_ratios: Sequence[float]) -> Comparison:
    """A trimmed mean and its Tukey-McLaughlin interval, which a few stalls cannot move."""
    ordered = sorted(log_ratios)
    cut = int(_TRIMMED_SHARE * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = math.sqrt(statistics.variance(winsorized) * (len(ordered) - 1) / (len(kept) * (len(kept) - 1)))
    centre, half_width = statistics.fmean(kept), t_quantile(0.975, len(kept) - 1) * error
    return Comparison(math.exp(centre), math.exp(centre - half_width), math.exp(centre + half_width))


def compare(
    baseline: Workload, candidate: Workload, rule: StoppingRule, memory: MemoryUse | None = None
) -> tuple[Comparison, int]:
    """Also returns the baseline's peak memory, which shows whether it does any work.

    `memory` is the candidate's, if that has been measured.
    """
    sides = (baseline, candidate)
    clear_caches()
    plans = [warm_up(baseline, rule), warm_up(candidate, rule, memory)]
    # Unequal batches would favour one of two equal workloads.
    alike = max(plan.calls for plan in plans) <= 2 * min(plan.calls for plan in plans)
    calls = [min(plan.calls for plan in plans) if alike else plan.calls for plan in plans]
    for side, count in zip(sides, calls, strict=True):
        side.time_round(count)
    least = max(_MIN_BLOCKS, rule.min_rounds)
    most = max(least, min(plan.max_rounds for plan in plans) / 2)

    samples: tuple[list[float], list[float]] = ([], [])
    log_ratios: list[float] = []
    for _ in range(_MAX_EXTENSIONS):
        deadline = now() + rule.max_seconds
        while len(log_ratios) < least or (now() < deadline and len(log_ratios) < most):
            # Each side is as often first as second, and a steady drift cancels within the block.
            for index in (0, 1, 1, 0) if len(log_ratios) % 2 else (1, 0, 0, 1):
                samples[index].append(max(sides[index].time_round(calls[index]), 1e-9))
            log_ratios.append(math.log(math.prod(samples[0][-2:]) / math.prod(samples[1][-2:])) / 2)
        comparison = estimate_speedup(log_ratios)
        if comparison.high / comparison.speedup - 1 <= _WANTED_HALF_WIDTH:
            break
    return comparison, plans[0].memory.peak_bytes
