"""What the pairs so far say about one benchmark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_mlx.analysis.pairs import paired_interval
from pytest_mlx.analysis.verdicts import Interval, classify
from pytest_mlx.counting.work import Work
from pytest_mlx.paired.messages import Offer
from pytest_mlx.paired.sides import Side
from pytest_mlx.paired.turns import Pair


@dataclass(frozen=True)
class Absent:
    """The base has no such benchmark."""

    skipped: str | None = None  # the reason, if it skipped the test


@dataclass(frozen=True)
class OtherWorkload:
    base: Offer
    change: Offer


@dataclass(frozen=True)
class Unreached:
    """A side should have got to the benchmark, and did not."""

    side: Side
    output: str | None


Gap = Absent | OtherWorkload | Unreached


@dataclass
class Evidence:
    id: str
    test: str
    pairs: list[Pair] = field(default_factory=list)
    gap: Gap | None = None  # why the sides cannot be compared

    @property
    def interval(self) -> Interval:
        return paired_interval([pair.log_ratio for pair in self.pairs])

    @property
    def ratios(self) -> tuple[float, ...]:
        return tuple(math.exp(pair.log_ratio) for pair in self.pairs)

    def tolerance(self, default: float) -> float:
        own = self.pairs[0].change.offer.tolerance
        return default if own is None else own

    def verdict(self, default_tolerance: float) -> str:
        return classify(self.interval, self.tolerance(default_tolerance))

    def work(self) -> tuple[Work, Work]:
        """Return the change's count and the base's."""
        change, base = zip(*((one.change.offer.work, one.base.offer.work) for one in self.pairs), strict=True)
        return _agreed(change), _agreed(base)


def _agreed(counts: Sequence[Work]) -> Work:
    """Return the count of one side's processes. If they disagree, it is not repeatable."""
    return counts[0] if all(one == counts[0] for one in counts) else replace(counts[0], repeatable=False)
