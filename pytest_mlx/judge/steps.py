"""Where a series of times moves to a new level. The work grows linearly with its length."""

import itertools
import math
import statistics
from collections.abc import Sequence

SMALLEST_STEP = math.log1p(0.05)
_CONFIRMING_RUNS = 3
_LEVEL_RUNS = 15  # a level is set by its first runs, so that a slow drift ends it too
_LARGE_STEP = math.log1p(0.2)
STEP_TO_SIGMA = 1.4826 / math.sqrt(2)


def noise_of(seconds: Sequence[float]) -> float:
    """The standard deviation of the logarithm, from successive differences, which steps barely touch."""
    moves = [abs(math.log(after / before)) for before, after in itertools.pairwise(seconds)]
    return STEP_TO_SIGMA * statistics.median_low(moves) if moves else 0.0


def find_steps(
    seconds: Sequence[float], last_is_confirmed: bool = False, noise: float | None = None
) -> list[int]:
    """The index of the first run of each new level. One odd run is no step, unless a verdict confirms it."""
    values = [math.log(one) for one in seconds]
    noise = noise_of(seconds) if noise is None else noise
    steps: list[int] = []
    start = 0
    for index in range(1, len(values)):
        settled = values[start : min(index, start + _LEVEL_RUNS)]
        level = statistics.median(settled)
        ahead = [value - level for value in values[index : index + _CONFIRMING_RUNS]]
        if len(ahead) == 1 and not last_is_confirmed:
            break
        step = statistics.median(ahead)
        least = max(SMALLEST_STEP, 4 * noise * math.sqrt(1 / 2 + 2 / len(settled)) + noise)
        if len(settled) < 2 or (len(ahead) < _CONFIRMING_RUNS and not last_is_confirmed):
            least = max(least, _LARGE_STEP)
        if abs(step) > least and all(one / step > 0.5 for one in ahead):
            start = _beginning(values, index, start + 1, level, step)
            steps.append(start)
    return steps


def _beginning(values: Sequence[float], index: int, earliest: int, level: float, step: float) -> int:
    """Noise can hide a small step for some runs: go back to the split that fits the two levels best."""
    best, best_fit, fit = index, 0.0, 0.0
    for candidate in range(index - 1, max(earliest, index - 4 * _LEVEL_RUNS) - 1, -1):
        fit += min(1.0, (values[candidate] - level) / step) - 0.4
        if fit > best_fit:
            best, best_fit = candidate, fit
    return best
