"""Counted work on the page: where each benchmark's estimated cost lies, and that cost over time."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_mlx.judge.work import cost_shares, known_figure, weights_for
from pytest_mlx.results.records import Past, Result, Run

_NAMED_PARTS = 4
_COLORS = 8  # in page.css


class Part(NamedTuple):
    name: str
    share: float
    color: int | None  # None for the rest


class CostBar(NamedTuple):
    result: Result
    parts: list[Part]  # none if FLOPs or bytes are unknown


def cost_bars(run: Run) -> list[CostBar]:
    """Return a bar for each of the user's counted benchmarks. An operation has one color in all."""
    counted = [(result, result.work) for result in run.results if result.kind is None and result.work]
    shares = [
        list(cost_shares(work, weights_for(result.device, run.hardware)).items()) if work.complete else []
        for result, work in counted
    ]
    uses = Counter(name for own in shares for name, _ in own[:_NAMED_PARTS])
    colors = {name: rank % _COLORS for rank, (name, _) in enumerate(uses.most_common())}
    bars = []
    for (result, _), own in zip(counted, shares, strict=True):
        parts = [Part(name or "waiting", share, colors[name]) for name, share in own[:_NAMED_PARTS]]
        if rest := sum(share for _, share in own[_NAMED_PARTS:]):
            parts.append(Part("other", rest, None))
        bars.append(CostBar(result, parts))
    return bars


def work_series(points: Sequence[Past]) -> tuple[str, list[tuple[int, float | None]]]:
    """Return what is plotted, and where it changes to what. It seldom does, so the list is short."""
    figures: list[float | None] = [
        weights_for(result.device, run.hardware).of_work(result.work)
        if result.work and result.work.complete
        else None
        for result, run in points
    ]
    name = "estimated cost"
    if figures[-1] is None:  # the operations are known even where their shapes are not
        operations: list[float | None] = [known_figure(result.work, "operations") for result, _ in points]
        name, figures = ("operations", operations) if operations[-1] else (name, figures)
    return name, [(at, figure) for at, figure in enumerate(figures) if not at or figure != figures[at - 1]]
