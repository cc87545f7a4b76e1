"""A against B, interleaved so that whatever the machine does, it does to both."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_mlx.measure.memory import MemoryUse, clear_caches
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import warm_up
from pytest_mlx.measure.turns import take_turns
from pytest_mlx.measure.workload import Workload, now
from pytest_mlx.student_t import t_quantile, trimmed_mean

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
    centre, error, degrees = trimmed_mean(log_ratios, int(_TRIMMED_SHARE * len(log_ratios)))
    half_width = t_quantile(0.975, degrees) * error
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

    turns = [functools.partial(side.time_round, count) for side, count in zip(sides, calls, strict=True)]
    log_ratios: list[float] = []
    for _ in range(_MAX_EXTENSIONS):
        deadline = now() + rule.max_seconds
        while len(log_ratios) < least or (now() < deadline and len(log_ratios) < most):
            # A steady drift cancels within a block of two rounds.
            block = take_turns(turns, lambda taken: len(taken[0]) == 2)
            old, new = (max(math.prod(seconds), 1e-18) for seconds in block)
            log_ratios.append(math.log(old / new) / 2)
        comparison = estimate_speedup(log_ratios)
        if comparison.high / comparison.speedup - 1 <= _WANTED_HALF_WIDTH:
            break
    return comparison, plans[0].memory.peak_bytes
