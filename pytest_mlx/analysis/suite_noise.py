"""How much a machine's built-in kernels vary from run to run.

A few runs of one kernel can agree by luck, and a neighbour can slow a kernel without touching its control.
The kernels cannot all be lucky at once, so together they show what the machine does to unchanged code.
"""

import itertools
import math
import statistics
from collections.abc import Iterable

from pytest_mlx.analysis.baseline import RECENT_RUNS
from pytest_mlx.analysis.steps import STEP_TO_SIGMA
from pytest_mlx.results.identity import same_workload
from pytest_mlx.results.records import Result, Run
from vllm_mlx.measure.stopping import standard_deviation


def suite_spread(newest_first: Iterable[Run], device: str | None) -> float:
    """The usual standard deviation of a logarithm of their times; 0 if none is stored."""
    with_kernels = ((run, kernels) for run in newest_first if (kernels := _kernels(run, device)))
    recent = list(itertools.islice(with_kernels, RECENT_RUNS))
    moves = [
        abs(math.log(one.seconds / before[one.id].seconds))
        for (later, after), (earlier, before) in itertools.pairwise(recent)
        if _repeats(later, earlier)
        for one in after.values()
        if one.id in before and same_workload(one, before[one.id])
    ]
    if moves:
        return STEP_TO_SIGMA * statistics.median(moves)
    # Until there are two runs, the rounds stand in: a kernel is timed too briefly to average out a neighbour.
    spreads = [one.spread for _, kernels in recent for one in kernels.values() if one.spread is not None]
    return min(1.0, standard_deviation(statistics.median(spreads))) if spreads else 0.0


def _kernels(run: Run, device: str | None) -> dict[str, Result]:
    """A regression is left out, or it would pass for noise and excuse its own retry."""
    return {
        one.id: one for one in run.results if one.kind and one.device == device and one.verdict != "slower"
    }


def _repeats(one: Run, other: Run) -> bool:
    """The same MLX at another time. Two files of one moment are copies, whose agreement says nothing."""
    return one.versions.get("MLX") == other.versions.get("MLX") and one.time != other.time
