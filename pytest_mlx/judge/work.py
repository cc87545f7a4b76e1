"""The estimated cost of counted work, and its verdict against another count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_mlx.counting.work import FIGURES, OperationWork, Work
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

    def only(self, figures: Sequence[str]) -> "Weights":
        """Return weights under which FLOPs and bytes cost nothing unless they are among `figures`."""
        return self._replace(
            bytes_per_second=self.bytes_per_second if "bytes" in figures else math.inf,
            flops_per_second=self.flops_per_second if "flops" in figures else math.inf,
        )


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
    def compared(self) -> tuple[str, ...]:
        """The figures that both counts have. Empty unless both can be trusted."""
        if self.baseline is None or not (is_steady(self.work) and is_steady(self.baseline)):
            return ()
        return tuple(filter(self.baseline.knows, known_figures(self.work)))

    @property
    def counted_alike(self) -> bool:
        return self.same_mlx and (self.baseline is None or self.baseline.rules == self.work.rules)

    @property
    def estimate(self) -> float | None:
        """The change in estimated cost, 0.1 being 10% more, over the figures that are compared."""
        if self.baseline is None or not self.compared:
            return None
        cost = self.weights.only(self.compared).of_work
        return cost(self.work) / cost(self.baseline) - 1

    @property
    def verdict(self) -> str | None:
        """Return "new", "same", "less" or "more"; None if the counts cannot be compared."""
        if self.baseline is None:
            return "new" if is_steady(self.work) else None
        if self.estimate is None or not self.counted_alike:
            return None
        if abs(self.estimate) <= self.tolerance:
            return "same"
        return "more" if self.estimate > 0 else "less"

    def by_operation(self) -> list[OperationChange]:
        """Return the operations whose count differs, the largest change in cost first."""
        old = _within(self.baseline, self.compared) if self.baseline else {}
        new = _within(self.work, self.compared if self.baseline else FIGURES)
        pairs = (
            OperationChange(name, old.get(name, NO_OPERATION), new.get(name, NO_OPERATION))
            for name in sorted({*old, *new})
        )
        cost = self.weights.of_operation
        changed = (one for one in pairs if one.before != one.after)
        return sorted(changed, key=lambda one: -abs(cost(one.after) - cost(one.before)))


def _within(work: Work, figures: Sequence[str]) -> dict[str, OperationWork]:
    """Return the operations, without their figures that are not among `figures`."""
    return {
        name: OperationWork(
            total.calls,
            total.flops if "flops" in figures else 0,
            total.bytes if "bytes" in figures else 0,
            total.dtypes if "bytes" in figures else (),  # they come with the shapes
        )
        for name, total in work.by_operation.items()
    }


def known_figures(work: Work) -> tuple[str, ...]:
    return tuple(filter(work.knows, FIGURES))


def is_steady(work: Work) -> bool:
    """Return whether a count can get a verdict: it has every operation, and it repeats."""
    return work.knows("operations") and work.repeatable is True


def steady_figure(work: Work | None, figure: str) -> int | None:
    """Return the "operations", "waits", "flops" or "bytes" of a count; None if unknown or varying."""
    if work is None or not is_steady(work) or not work.knows("operations" if figure == "waits" else figure):
        return None
    return int(getattr(work, figure))


class _Saved(NamedTuple):
    work: Work
    commit: str | None
    same_mlx: bool


def against_history(
    work: Work, device: str | None, run: Run, baseline: Sequence[Past], tolerance: float
) -> WorkChange:
    """Compare with the cheapest count of the baseline's runs and anchors, so that steps cannot add up."""
    weights = weights_for(device, run)
    saved: list[_Saved] = []
    for result, past_run in baseline:
        if result.work_verdict == "more":
            saved.clear()  # a baseline has such a run only if its timing showed the work to be harmless
        if result.work and result.device == device:
            same_mlx = _same_mlx(past_run, run)
            if result.anchor and result.anchor.work and result.work_verdict != "more":
                saved.append(_Saved(result.anchor.work, result.anchor.work_commit, same_mlx))
            saved.append(_Saved(result.work, past_run.commit, same_mlx))
    if not saved:
        return WorkChange(work, None, weights, tolerance)
    alike = [
        count
        for count in saved
        if count.same_mlx and count.work.rules == work.rules and count.work.knows("operations")
    ]
    # Where two counts of the same code have once differed, two others may agree by chance.
    varied = [count for count in alike if not count.work.repeatable]
    # Costs can be ranked only over the same figures.
    as_full = [count for count in alike if all(map(count.work.knows, known_figures(work)))]
    cost = weights.only(known_figures(work)).of_work
    chosen = min(reversed(varied or as_full or alike[-1:] or saved[-1:]), key=lambda count: cost(count.work))
    return WorkChange(work, chosen.work, weights, tolerance, chosen.same_mlx, chosen.commit)


def _same_mlx(one: Run, other: Run) -> bool:
    def facts(run: Run) -> tuple[object, ...]:
        return run.versions.get("MLX"), run.hardware.backend, run.method

    return facts(one) == facts(other)


def cost_shares(work: Work, weights: Weights) -> dict[str | None, float]:
    """Return each operation's share of the estimated cost, the largest first. None stands for waiting."""
    cost = weights.only(known_figures(work)).of_operation
    costs: dict[str | None, float] = {name: cost(total) for name, total in work.by_operation.items()}
    costs[None] = (work.waits + 1) * weights.wait_seconds
    total = sum(costs.values())
    return {name: costs[name] / total for name in sorted(costs, key=lambda name: -costs[name])}


def estimates(result: Result) -> tuple[int | None, int | None]:
    """Return the counted bytes and FLOPs of a user's benchmark, each only if none was declared."""
    if result.kind or result.seconds is None:
        return None, None
    moved, flops = (steady_figure(result.work, figure) or None for figure in ("bytes", "flops"))
    return None if result.bytes else moved, None if result.flops else flops
