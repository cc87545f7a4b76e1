"""The figures that work.js draws: where each benchmark's estimated cost lies, and that cost over time."""

from collections.abc import Sequence
from typing import Any

from pytest_mlx.analysis.work import cost_shares, is_steady, weights_for
from pytest_mlx.report.findings import short_label
from pytest_mlx.report.work_text import describe_work
from pytest_mlx.results.records import Past, Result, Run

_NAMED_PARTS = 4


def cost_bars(results: Sequence[Result], run: Run) -> list[dict[str, Any]]:
    """A bar for each of the user's benchmarks whose count is complete."""
    bars = []
    for result in results:
        if result.kind is None and result.work and result.work.complete and result.work.operations:
            shares = list(cost_shares(result.work, weights_for(result.device, run)).items())
            parts = {name or "waiting": round(share, 4) for name, share in shares[:_NAMED_PARTS]}
            parts["other"] = round(sum(share for _, share in shares[_NAMED_PARTS:]), 4)
            total = describe_work(result.work)
            bars.append({"id": result.id, "name": short_label(result), "total": total, "parts": parts})
    return bars


def cost_steps(points: Sequence[Past]) -> list[tuple[int, float | None]]:
    """Where in a trend the estimated cost changes, and to what. It seldom does, so this is short."""
    costs = [
        weights_for(one.device, run).of_work(one.work) if one.work and is_steady(one.work) else None
        for one, run in points
    ]
    return [(index, cost) for index, cost in enumerate(costs) if not index or cost != costs[index - 1]]
