"""The estimated cost of counted work, and its finding against another count."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.counting.work import VIEWS, LineWork, OperationWork, Work
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Finding, Result


class Weights(NamedTuple):
    """Round figures for a kind of device. Being constants, they give one count the same cost in every run."""

    bytes_per_second: float
    flops_per_second: float
    operation_seconds: float
    wait_seconds: float

    def of_operation(self, one: OperationWork) -> float:
        moving, computing = one.bytes / self.bytes_per_second, one.flops / self.flops_per_second
        return moving + computing + one.calls * self.operation_seconds

    def of_line(self, one: LineWork | Work) -> float:
        total = OperationWork(one.operations, one.flops, one.bytes)
        return self.of_operation(total) + one.waits * self.wait_seconds

    def of_work(self, work: Work) -> float:
        return self.of_line(work) + self.wait_seconds  # one more, for its result

    def of_calls(self, work: Work) -> float:
        """Return the mean cost of the calls that were counted, for work that varies."""
        return (self.of_work(work) + self.of_work(work.later or work)) / 2

    def for_counts(self, *counts: Work) -> "Weights":
        """Return the weights for comparing these. Where one lacks its shapes, only operations cost."""
        if all(work.knows("bytes") for work in counts):
            return self
        return self._replace(bytes_per_second=math.inf, flops_per_second=math.inf)


_WEIGHTS = {
    "cpu": Weights(10e9, 50e9, 2e-6, 20e-6),
    "metal": Weights(200e9, 5e12, 3e-6, 150e-6),
    "cuda": Weights(2e12, 100e12, 4e-6, 30e-6),
}
TYPICAL_WEIGHTS = _WEIGHTS["metal"]  # for ranking operations where the device is not at hand


def weights_for(device: str | None, hardware: HardwareInfo) -> Weights:
    if device != "gpu":
        return _WEIGHTS["cpu"]
    return _WEIGHTS["cuda" if hardware.backend == "cuda" else "metal"]


def compare_work(
    now: Sequence[Measurement], base: Sequence[Measurement], weights: Weights, tolerance: float
) -> Finding:
    """Compare the counts at the point where the two sides' processes come nearest each other."""
    after, before = ([one.work for one in side if one.work] for side in (now, base))
    if not before:
        return Finding("work", "new")
    counted = next(one for one in base if one.work)
    work, baseline = after[0], before[0]
    unknown = Finding("work", "unknown", tolerance=tolerance, commit=counted.commit, counts=(baseline, work))
    if not counted_alike(now[0], counted):
        return replace(unknown, why="other_mlx")
    if all(one.unknown - baseline.unknown for one in after):
        return replace(unknown, why="lost", fails=True)
    if not (work.knows("operations") and baseline.knows("operations")):
        return replace(unknown, why="uncounted")

    cost_of = weights.for_counts(*after, *before).of_calls
    costs = list(map(cost_of, after))
    cost, base_cost = nearest(costs, list(map(cost_of, before)))
    compared = replace(unknown, now=cost, base=base_cost)
    # A few views alone are no change: whether a cached table needs one depends on earlier tests.
    views = min((_views(work) - _views(baseline)) * weights.operation_seconds, weights.wait_seconds)
    if cost > max(base_cost * (1 + tolerance), base_cost + views * (1 + tolerance)):
        return replace(compared, status="more", fails=True)
    if cost < base_cost * (1 - tolerance):
        return replace(compared, status="less")
    if max(costs) > min(costs) * (1 + tolerance):
        return replace(unknown, why="varies")
    if not (work.knows("bytes") and baseline.knows("bytes")):  # as many operations, of any size
        return replace(unknown, why="uncounted")
    return replace(compared, status="same")


def _views(work: Work) -> int:
    return sum(one.calls for name, one in work.by_operation.items() if name in VIEWS and not one.bytes)


def counted_alike(one: Measurement, other: Measurement) -> bool:
    """Another MLX may build another graph from the same code, and other rules give it another cost."""
    assert one.work is not None
    assert other.work is not None
    return (one.versions.get("MLX"), one.work.rules) == (other.versions.get("MLX"), other.work.rules)


def nearest(now: Sequence[float], base: Sequence[float]) -> tuple[float, float]:
    """Return the points of two ranges of figures that are nearest each other; equal ones if they overlap."""
    point = min(max(min(base), min(now)), max(now))
    return point, min(max(point, min(base)), max(base))


def known_figure(work: Work | None, figure: str) -> int | None:
    """Return the "operations", "waits", "flops" or "bytes" of a count; None if unknown or varying."""
    if work is None or not work.repeatable or not work.knows("operations" if figure == "waits" else figure):
        return None
    return int(getattr(work, figure))


def cost_shares(work: Work, weights: Weights) -> dict[str | None, float]:
    """Return each operation's share of the estimated cost, the largest first. None stands for waiting."""
    costs: dict[str | None, float] = {
        name: weights.of_operation(one) for name, one in work.by_operation.items()
    }
    costs[None] = (work.waits + 1) * weights.wait_seconds
    total = sum(costs.values())
    return {name: costs[name] / total for name in sorted(costs, key=lambda name: -costs[name])}


def estimates(result: Result) -> tuple[int | None, int | None]:
    """Return the counted bytes and FLOPs of a user's benchmark, each only if none was declared."""
    if result.kind or result.seconds is None:
        return None, None
    moved, flops = (known_figure(result.work, figure) or None for figure in ("bytes", "flops"))
    return None if result.bytes else moved, None if result.flops else flops
