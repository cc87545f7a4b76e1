"""The estimated cost of counted work, and its verdict against another count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_mlx.counting.work import OperationWork, Work
from pytest_mlx.results.records import Past, Result, Run

NO_OPERATION = OperationWork(0, 0, 0)


class Weights(NamedTuple):
    """Round figures for a kind of device. Being constants, they give one count the same cost in every run."""

    bytes_per_second: float
    flops_per_second: float
    operation_seconds: float
    wait_seconds: float

    def of_operation(self, one: OperationWork) -> float:
        moving, computing = one.bytes / self.bytes_per_second, one.flops / self.flops_per_second
        return moving + computing + one.calls * self.operation_seconds

    def of_work(self, work: Work) -> float:
        total = OperationWork(work.operations, work.flops, work.bytes)
        return self.of_operation(total) + (work.waits + 1) * self.wait_seconds  # one more, for its result


_WEIGHTS = {
    "cpu": Weights(10e9, 50e9, 2e-6, 20e-6),
    "metal": Weights(200e9, 5e12, 3e-6, 150e-6),
    "cuda": Weights(2e12, 100e12, 4e-6, 30e-6),
}


def weights_for(device: str | None, run: Run) -> Weights:
    return _WEIGHTS["cpu" if device != "gpu" else "cuda" if run.hardware.backend == "cuda" else "metal"]


class OperationChange(NamedTuple):
    name: str
    before: OperationWork
    after: OperationWork


@dataclass(frozen=True)
class WorkChange:
    """A count against its baseline."""

    work: Work
    baseline: Work | None
    weights: Weights
    tolerance: float
    same_mlx: bool = True  # another version or backend may build another graph from the same code
    baseline_commit: str | None = None

    @property
    def estimate(self) -> float | None:
        """The change in estimated cost, 0.1 being 10% more; None unless both counts can be trusted."""
        if self.baseline is None or not (is_steady(self.work) and is_steady(self.baseline)):
            return None
        return self.weights.of_work(self.work) / self.weights.of_work(self.baseline) - 1

    @property
    def verdict(self) -> str | None:
        """Return "new", "same", "less" or "more"; None if the counts cannot be compared."""
        if self.baseline is None:
            return "new" if is_steady(self.work) else None
        if self.estimate is None or not self.same_mlx:
            return None
        if abs(self.estimate) <= self.tolerance:
            return "same"
        return "more" if self.estimate > 0 else "less"

    def by_operation(self) -> list[OperationChange]:
        """Return the operations whose count differs, the largest change in cost first."""
        old, new = self.baseline.by_operation if self.baseline else {}, self.work.by_operation
        pairs = (
            OperationChange(name, old.get(name, NO_OPERATION), new.get(name, NO_OPERATION))
            for name in sorted({*old, *new})
        )
        cost = self.weights.of_operation
        changed = (one for one in pairs if one.before != one.after)
        return sorted(changed, key=lambda one: -abs(cost(one.after) - cost(one.before)))


def is_steady(work: Work) -> bool:
    return work.complete and work.repeatable is True


def against_history(
    work: Work, device: str | None, run: Run, baseline: Sequence[Past], tolerance: float
) -> WorkChange:
    """Compare with the cheapest count of the baseline's runs, so that small steps cannot add up."""
    weights = weights_for(device, run)
    counted: list[tuple[Work, Run]] = []
    for result, past_run in baseline:
        if result.work_verdict == "more":
            counted.clear()  # a baseline has such a run only if its timing showed the work to be harmless
        if result.work and result.device == device:
            counted.append((result.work, past_run))
    if not counted:
        return WorkChange(work, None, weights, tolerance)
    alike = [one for one in counted if one[0].complete and _same_mlx(one[1], run)]
    # Where two calls have once differed, two others may agree by chance.
    varied = [one for one in alike if not one[0].repeatable]
    chosen, its_run = min(reversed(varied or alike or counted[-1:]), key=lambda one: weights.of_work(one[0]))
    return WorkChange(work, chosen, weights, tolerance, _same_mlx(its_run, run), its_run.commit)


def _same_mlx(one: Run, other: Run) -> bool:
    def facts(run: Run) -> tuple[object, ...]:
        return run.versions.get("MLX"), run.hardware.backend, run.method

    return facts(one) == facts(other)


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
    work = result.work
    if work is None or result.kind or not is_steady(work):
        return None, None
    return None if result.bytes else work.bytes or None, None if result.flops else work.flops or None
