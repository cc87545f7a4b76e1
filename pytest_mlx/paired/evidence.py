"""What the pairs so far say about one benchmark."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_mlx.judge.differences import version_differences
from pytest_mlx.judge.memory import MemoryChange, MemoryFigures
from pytest_mlx.judge.pairs import (
    MIN_PAIRS,
    MOST_PROCESSES,
    PROCESSES_TO_AGREE,
    PROCESSES_TO_AGREE_IF_LONG,
    nearest,
    paired_interval,
    total_overrules,
)
from pytest_mlx.judge.verdicts import Interval, TimeChange, Verdict, classify
from pytest_mlx.counting.work import Work
from pytest_mlx.paired.messages import Explained, Offer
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
class Unfinished:
    """A side should have measured the benchmark, and did not."""

    side: Side
    output: str | None


Gap = Absent | OtherWorkload | Unfinished


@dataclass
class Evidence:
    id: str
    test: str
    base: Side
    default_tolerance: float
    pairs: list[Pair] = field(default_factory=list)
    gap: Gap | None = None  # why the sides cannot be compared

    @property
    def offer(self) -> Offer:
        """The change's first."""
        return self.pairs[0].change.offer

    @property
    def tolerance(self) -> float:
        return self.default_tolerance if self.offer.tolerance is None else self.offer.tolerance

    @property
    def median_interval(self) -> Interval:
        return paired_interval([pair.log_ratio for pair in self.pairs])

    @property
    def total_interval(self) -> Interval:
        return paired_interval([pair.total_log_ratio for pair in self.pairs])

    @property
    def by_total(self) -> bool:
        return total_overrules(self.median_interval, self.total_interval, self.tolerance)

    @property
    def interval(self) -> Interval:
        return self.total_interval if self.by_total else self.median_interval

    @property
    def ratios(self) -> tuple[float, ...]:
        by_total = self.by_total
        return tuple(math.exp(pair.total_log_ratio if by_total else pair.log_ratio) for pair in self.pairs)

    @property
    def verdict(self) -> str:
        return classify(self.interval, self.tolerance)

    @property
    def rates(self) -> dict[str, "Evidence"]:
        """By id, the evidence on each of the change's rates, from the same calls."""
        found = {}
        for name in self.pairs[0].change.rates if self.pairs else ():
            rate = found[f"{self.id}::{name}"] = replace(self, id=f"{self.id}::{name}", pairs=[])
            for pair in self.pairs:
                if name in pair.base.rates and name in pair.change.rates:
                    rate.pairs.append(Pair(pair.base.of_rate(name), pair.change.of_rate(name), pair.by_call))
                else:
                    rate.gap = self.gap or Absent()
        return found

    @property
    def base_lacks_it(self) -> bool:
        return isinstance(self.gap, Absent | OtherWorkload)

    @property
    def base_lacks_a_part(self) -> bool:
        return self.base_lacks_it or any(rate.base_lacks_it for rate in self.rates.values())

    def needs_timing(self, in_time: bool, has_more_work: bool) -> bool:
        if len(self.pairs) < MIN_PAIRS:
            return True
        verdicts = [self.verdict, *(rate.verdict for rate in self.rates.values() if not rate.gap)]
        # More work fails a test unless the timing rules out a slowdown, which "same" alone does not.
        unproven = has_more_work and verdicts[0] == "same" and self.interval.high > self.tolerance
        return in_time and ("inconclusive" in verdicts or unproven)

    def with_time(self, verdict: Verdict, seconds: float, versions: Mapping[str, str]) -> Verdict:
        """Return the verdict with the change in time. `seconds` and `versions` are the change's."""
        assert verdict.against is not None
        now, before = self._explained()
        # The machine's speed wanders, so the base's time is given at the speed at which `seconds` was taken.
        against = replace(
            verdict.against,
            seconds=seconds / (1 + self.median_interval.estimate),
            ratios=self.ratios,
            profile=before.profile,
        )
        if self.by_total:
            seconds = statistics.fmean(pair.change.mean_seconds for pair in self.pairs)
        change = TimeChange(
            seconds=seconds,
            baseline_seconds=seconds / (1 + self.interval.estimate),
            statistic="mean" if self.by_total else "median",
            interval=self.interval,
            tolerance=self.tolerance,
            baseline_runs=len(self.pairs),
            baseline_commit=against.commit,
            versions=version_differences(against.versions, versions),
        )
        verdict = replace(verdict, functions=now.functions, baseline_functions=before.functions)
        return replace(verdict, change=change, against=against, profile=now.profile)

    def needs_explaining(self, always: bool) -> bool:
        """Profiles take calls, so they wait for a sign of a slowdown, and a pair that can decide."""
        is_explained = any(pair.change.explained for pair in self.pairs)
        if is_explained or len(self.pairs) < MIN_PAIRS - 1:
            return False
        ratios = (pair.total_log_ratio for pair in self.pairs)
        return self.offer.plan is not None and (always or statistics.fmean(ratios) > self.tolerance / 2)

    def _explained(self) -> tuple[Explained, Explained]:
        """Return the change's profiles and the base's."""
        found = ((pair.change.explained, pair.base.explained) for pair in self.pairs)
        return next(((change, base) for change, base in found if change and base), (Explained(), Explained()))

    def work(self) -> tuple[Work, Work]:
        """Return the change's count and the base's."""
        change, base = self._counts()
        return _agreed(change), _agreed(base)

    @property
    def needs_count(self) -> bool:
        """Equal counts have repeated, in two processes. Unequal ones may be chance, as from unseeded data."""
        change, base = self.work()
        differ = change != base and change.repeatable is not False and base.repeatable is not False
        return differ and len(self._counts()[0]) < self._processes_to_agree

    def memory(self) -> MemoryChange:
        """Compare each figure at the point where the two sides' processes come nearest each other."""
        change, base = (zip(*side, strict=True) for side in self._memory_figures())
        now, before = zip(*map(nearest, change, base), strict=True)
        return MemoryChange(MemoryFigures(*now), MemoryFigures(*before), self.tolerance)

    @property
    def needs_memory(self) -> bool:
        change, base = self._memory_figures()
        enough = self._processes_to_agree if len(set(change)) == len(set(base)) == 1 else MOST_PROCESSES
        return len(change) < enough and self.memory().verdict != "same"

    @property
    def _processes_to_agree(self) -> int:
        return PROCESSES_TO_AGREE_IF_LONG if self.offer.long else PROCESSES_TO_AGREE

    def _counts(self) -> tuple[list[Work], list[Work]]:
        return (
            [work for pair in self.pairs if (work := pair.change.offer.work)],
            [work for pair in self.pairs if (work := pair.base.offer.work)],
        )

    def _memory_figures(self) -> tuple[list[MemoryFigures], list[MemoryFigures]]:
        return (
            [use.judged for pair in self.pairs if (use := pair.change.offer.memory)],
            [use.judged for pair in self.pairs if (use := pair.base.offer.memory)],
        )


def _agreed(counts: Sequence[Work]) -> Work:
    """Return the count of one side's processes. If they disagree, it is not repeatable."""
    return counts[0] if all(work == counts[0] for work in counts) else replace(counts[0], repeatable=False)
