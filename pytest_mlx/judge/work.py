"""The estimated cost of counted work, and its finding against another count."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_mlx.counting.work import METAL, Work
from pytest_mlx.counting.work import Weights as Weights
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Finding, Result

_WEIGHTS = {
    "cpu": Weights(10e9, 50e9, 2e-6, 20e-6, 0.2e-6, 20e-6),
    "metal": METAL,
    "cuda": Weights(2e12, 100e12, 4e-6, 30e-6, 1e-6, 30e-6),
}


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
    if cost > base_cost * (1 + tolerance):
        return replace(compared, status="more", fails=True)
    if cost < base_cost * (1 - tolerance):
        return replace(compared, status="less")
    if max(costs) > min(costs) * (1 + tolerance):
        return replace(unknown, why="varies")
    if not (work.knows("bytes") and baseline.knows("bytes")):  # as many operations, of any size
        return replace(unknown, why="uncounted")
    # A count on a CPU stands in for a larger model, whose FLOPs and bytes would outweigh these fixed costs.
    size, base_size = nearest(list(map(_size_cost, after)), list(map(_size_cost, before)))
    if work.machine == METAL.name and size > base_size * (1 + tolerance):
        return replace(unknown, why="small")
    return replace(compared, status="same")


def _size_cost(work: Work) -> float:
    return work.bytes / METAL.bytes_per_second + work.flops / METAL.flops_per_second


def counted_alike(one: Measurement, other: Measurement) -> bool:
    """Another MLX or device may build another graph of the same code, and other rules give another cost."""
    assert one.work is not None
    assert other.work is not None
    is_one_graph = (
        one.versions.get("MLX") == other.versions.get("MLX") and one.work.machine == other.work.machine
    )
    return is_one_graph and one.work.rules == other.work.rules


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
    """Return each operation's share of the estimated cost, the largest first. None stands for the rest."""
    weights = work.weights or weights
    costs: dict[str | None, float] = {
        name: weights.of_operation(one, name) for name, one in work.by_operation.items()
    }
    costs[None] = weights.of_work(work) - sum(costs.values())
    total = sum(costs.values())
    return {name: costs[name] / total for name in sorted(costs, key=lambda name: -costs[name])}


def estimates(result: Result) -> tuple[int | None, int | None]:
    """Return the counted bytes and FLOPs of a user's benchmark, each only if none was declared."""
    if result.kind or result.seconds is None:
        return None, None
    moved, flops = (known_figure(result.work, figure) or None for figure in ("bytes", "flops"))
    return None if result.bytes else moved, None if result.flops else flops
