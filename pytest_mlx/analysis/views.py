"""A result seen against its baseline in three ways: by the clock, by a control, and the control itself."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_mlx.analysis.baseline import ANCHOR_RUNS, Baseline, Past, summarise
from pytest_mlx.analysis.estimates import FEW_RUNS, Estimate, Point, estimate_change
from pytest_mlx.results.records import Anchor, Result
from vllm_mlx.measure.stopping import relative_spread, standard_error

# Work that is this much steadier than its ratio to any control does not feel what the controls feel.
_INDEPENDENT_BELOW = 0.4
_CLEAR_MOVE = 0.1  # of a control's time within one run, as a logarithm
# On a CPU, where its arrays lie moves memory-bound work by this much, and no round shows it.
_PLACEMENT_ERROR = 0.015
_PLACEMENT_ERROR_OF_SEVERAL = 0.01  # users' benchmarks move through several placements
_MEMORY_CONTROLS = ("memory", "parallel")
# Neighbouring rounds share the machine's mood, so they count for less than independent ones.
_ROUNDS_PER_INDEPENDENT_SAMPLE = 1.5


@dataclass(frozen=True)
class Views:
    absolute: Estimate
    control_name: str | None = None
    control: Estimate | None = None  # the control's own change
    relative: Estimate | None = None  # None unless the workload follows the control
    in_step: bool = False  # whether they were seen to speed up and slow down together
    usual_speed: bool = False  # whether a good run had a control this slow
    anchor: Anchor | None = None  # to hand on to the next run


def compute_views(
    result: Result,
    baseline: Baseline,
    mlx_version: str | None,
    tolerance: float,
    benchmarks: int,
    middle_of_three: bool = False,
) -> Views:
    estimate = functools.partial(estimate_change, benchmarks=benchmarks, middle_of_three=middle_of_three)
    # The controls are MLX code too: they speak for the machine only within one version.
    alike = [past.result for past in baseline.good if past.mlx_version == mlx_version]
    name = _steadiest_control(alike, result) if alike else None
    follows = (
        name is not None and len(alike) >= min(FEW_RUNS, len(baseline.good)) and _follows(alike, result, name)
    )
    anchor = baseline.anchor and _renewed(
        baseline.anchor, baseline.good, name if follows else None, tolerance
    )

    earlier = [_point(past.result) for past in baseline.good]
    views = Views(estimate(_point(result), earlier, _level(anchor, None)), anchor=anchor)
    if name is None:
        return views
    own = [_control_point(one, name) for one in alike]
    views = replace(views, control_name=name, control=estimate_change(_control_point(result, name), own))
    if not follows:
        return views
    level = _level(anchor, name) if anchor and anchor.mlx_version == mlx_version else None
    ratios = [_point(one, name) for one in alike]
    now = _point(result, name)
    in_step = any(
        move > _CLEAR_MOVE and abs(step) < move / 3 for move, step in (one.response for one in [*ratios, now])
    )
    usual_speed = now.machine <= max(one.machine for one in ratios) + math.log1p(tolerance) / 2
    return replace(views, relative=estimate(now, ratios, level), in_step=in_step, usual_speed=usual_speed)


def _steadiest_control(earlier: Sequence[Result], result: Result) -> str | None:
    """On a quiet machine any control is steady within a run, so the earlier runs must agree on it too."""
    results = [*earlier, result]

    def unsteadiness(name: str) -> float:
        ratios = [math.log(one.seconds / one.control_seconds[name]) for one in earlier]
        steps = [abs(after - before) for before, after in itertools.pairwise(ratios)]
        return statistics.fmean(one.control_spread[name] for one in results) + statistics.median(steps or [0])

    shared = [
        name
        for name in result.control_seconds
        if all(name in one.control_seconds and name in one.control_spread for one in results)
    ]
    return min(shared, key=unsteadiness, default=None)


def _follows(earlier: Sequence[Result], result: Result, control: str) -> bool:
    results = [*earlier, result]
    return sum(map(_spread, results)) >= _INDEPENDENT_BELOW * sum(
        one.control_spread[control] for one in results
    )


def _spread(result: Result) -> float:
    return relative_spread(result.samples) if result.spread is None else result.spread


def _error(result: Result, spread: float) -> float:
    rounds = max(1, round((result.rounds or len(result.samples)) / _ROUNDS_PER_INDEPENDENT_SAMPLE))
    return min(1.0, standard_error(abs(spread), rounds))


def _point(result: Result, control: str | None = None) -> Point:
    if control is None:
        return Point(math.log(result.seconds), _error(result, _spread(result)))
    machine = math.log(result.control_seconds[control])
    error, response = _error(result, result.control_spread[control]), result.control_response.get(control)
    if result.device == "cpu" and control in _MEMORY_CONTROLS:
        error = math.hypot(error, _PLACEMENT_ERROR if result.kind else _PLACEMENT_ERROR_OF_SEVERAL)
    return Point(math.log(result.seconds) - machine, error, machine, response or Point.response)


def _control_point(result: Result, control: str) -> Point:
    return Point(math.log(result.control_seconds[control]), _error(result, result.control_spread[control]))


def _level(anchor: Anchor | None, control: str | None) -> Point | None:
    if anchor is None or (control and control not in anchor.control_seconds):
        return None
    machine = math.log(anchor.control_seconds[control]) if control else 0.0
    return Point(math.log(anchor.seconds) - machine, machine=machine)


def _renewed(anchor: Anchor, good: Sequence[Past], control: str | None, tolerance: float) -> Anchor:
    """The anchor follows a lasting improvement, and a new MLX version's controls. It never follows a loss."""
    latest = good[-ANCHOR_RUNS:]
    if len(latest) == ANCHOR_RUNS and {past.mlx_version for past in latest} == {latest[0].mlx_version} != {
        anchor.mlx_version
    }:
        new = summarise(latest)
        controls = {name: one * anchor.seconds / new.seconds for name, one in new.control_seconds.items()}
        anchor = replace(anchor, control_seconds=controls, mlx_version=new.mlx_version)

    latest = good[-FEW_RUNS:]
    if len(latest) < FEW_RUNS:
        return anchor
    peaks = [past.result.peak_memory_bytes for past in latest if past.result.peak_memory_bytes is not None]
    if anchor.peak_memory_bytes is not None and len(peaks) == FEW_RUNS:
        anchor = replace(anchor, peak_memory_bytes=min(anchor.peak_memory_bytes, max(peaks)))

    comparable = [past for past in good if control is None or control in past.result.control_seconds]
    same_version = all(past.mlx_version == anchor.mlx_version for past in latest)
    level = _level(anchor, control)
    if level is None or (control and not same_version) or comparable[-FEW_RUNS:] != list(latest):
        return anchor
    values = [
        math.log(past.result.seconds / past.result.control_seconds.get(control or "", 1))
        for past in comparable
    ]
    noise = estimate_change(level, [Point(value) for value in values]).run_spread
    gains = [level.value - value for value in values[-FEW_RUNS:]]
    if min(gains) > 2 * noise and statistics.median(gains) > max(math.log1p(tolerance), 3 * noise):
        return replace(summarise(latest), peak_memory_bytes=anchor.peak_memory_bytes)
    return anchor
