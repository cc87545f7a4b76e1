"""The verdict on memory: a call's peak, its inputs and what it retains, each against a baseline."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from pytest_mlx.results.records import Anchor, Result

if TYPE_CHECKING:
    from pytest_mlx.measure.memory import MemoryUse

_SLACK_BYTES = 64 * 1024  # the allocator rounds each buffer up to a page


class MemoryFigures(NamedTuple):
    """The figures that are judged, in bytes. None if one was not measured."""

    peak: int | None = None
    input: int | None = None
    retained: int | None = None

    @classmethod
    def of(cls, use: "MemoryUse") -> "MemoryFigures":
        return cls(use.peak_bytes, use.input_bytes, use.retained_bytes)

    @classmethod
    def stored_in(cls, record: Result | Anchor) -> "MemoryFigures":
        return cls(record.peak_memory_bytes, record.input_memory_bytes, record.retained_memory_bytes)

    def least(self, other: "MemoryFigures") -> "MemoryFigures":
        """Return the smaller of each figure, so that growth counts only if both measurements show it."""
        measured = ([size for size in pair if size is not None] for pair in zip(self, other, strict=True))
        return MemoryFigures(*(min(sizes, default=None) for sizes in measured))


class FigureChange(NamedTuple):
    name: str  # "peak", "input" or "retained"
    verdict: str
    now_bytes: int
    baseline_bytes: int


@dataclass(frozen=True)
class MemoryChange:
    now: MemoryFigures
    baseline: MemoryFigures | None
    tolerance: float

    def compared(self) -> list[FigureChange]:
        """Return the figures that both sides have."""
        rows = zip(MemoryFigures._fields, self.now, self.baseline or MemoryFigures(), strict=True)
        return [
            FigureChange(name, classify_memory(now, before, self.tolerance), now, before)
            for name, now, before in rows
            if now is not None and before is not None
        ]

    @property
    def verdict(self) -> str | None:
        """Return "larger" if any figure is, else "smaller", "same" or "new". None if nothing was measured."""
        found = {figure.verdict for figure in self.compared()}
        unjudged = None if self.now == MemoryFigures() else "new"
        return next((verdict for verdict in ("larger", "smaller", "same") if verdict in found), unjudged)


def classify_memory(now_bytes: int, baseline_bytes: int, tolerance: float) -> str:
    if abs(now_bytes - baseline_bytes) <= max(tolerance * baseline_bytes, _SLACK_BYTES):
        return "same"
    return "larger" if now_bytes > baseline_bytes else "smaller"
