"""Measuring a line of commits, the oldest first.

Each commit gets a cheap look: one count and, if it is timed, the fewest pairs against the first commit.
Where that suggests a step, the two commits around it are compared directly, and only that gives a verdict.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from pytest_mlx.judge.memory import MemoryChange, MemoryFigures
from pytest_mlx.judge.trends import SMALLEST_WORK_STEP
from pytest_mlx.judge.verdicts import Interval
from pytest_mlx.judge.work import WorkChange, is_steady, weights_for
from pytest_mlx.paired.commit_results import with_seconds
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.experiment import Limits
from pytest_mlx.report.verdict_text import describe_interval
from pytest_mlx.report.work_text import describe_reason
from pytest_mlx.results.records import Past, Result, Run, parse_time


@dataclass(frozen=True)
class Measured:
    """One commit of a timeline."""

    run: Run  # dated like the commit
    notes: dict[str, str]  # by test or benchmark: what stays unknown, and why
    against_first: dict[str, Interval]  # by benchmark: the change in time


class Timeline:
    def __init__(self, commits: Commits, limits: Limits) -> None:
        self._commits, self._limits = commits, limits
        self.measured: list[Measured] = []
        self.points: dict[str, list[Past]] = {}  # by benchmark, since its workload last changed

    def add(self, measured: Measured) -> None:
        self.measured.append(measured)
        for result in measured.run.results:
            self.points[result.id] = [*self._earlier(result), Past(result, measured.run)]

    def measure(self, commit: str) -> Measured:
        """Measure the commit that follows those that have been added."""
        results, errors = self._commits.count(commit)
        notes = {test: f"did not run: {error}" for test, error in errors.items()}
        notes |= {result.id: result.reason for result in results.values() if result.reason}
        against_first = self._add_times(commit, results, notes) if self._limits.timed else {}

        suspects = {
            result.rate_of or result.id: self._earlier(result)[-1].run.commit
            for result in results.values()
            if self._may_differ(result)
        }
        for result in self._compared(suspects, commit, self._limits):
            if not result.against:
                notes[result.id] = f"could not tell whether it changed: {result.reason}"
            elif result.id in results:
                results[result.id] = with_seconds(result, results[result.id].seconds)

        for result in results.values():
            if result.change and result.verdict == "inconclusive":
                notes[result.id] = (
                    f"could not tell whether its time changed: {describe_interval(result.change)}"
                )
            elif result.work and not is_steady(result.work):
                notes.setdefault(result.id, describe_reason(self.work_change(result, result)) or "")
        run = replace(self._commits.run, commit=commit, branch=None, dirty=False, time=self._date(commit))
        return Measured(replace(run, results=tuple(results.values())), notes, against_first)

    def work_change(self, result: Result, before: Result) -> WorkChange:
        assert result.work is not None
        weights = weights_for(result.device, self._commits.run)
        return WorkChange(result.work, before.work, weights, SMALLEST_WORK_STEP)

    def _add_times(
        self, commit: str, results: dict[str, Result], notes: dict[str, str]
    ) -> dict[str, Interval]:
        """Give each result its time at the speed that the machine had at the first commit."""
        # The first commit takes turns with itself, so that its time is of the same kind as the others.
        bases = {
            name: first.run.commit if (first := self._first_timed(result)) else commit
            for name, result in results.items()
        }
        against_first = {}
        for timed in self._compared(bases, commit, replace(self._limits, seconds=0)):
            if not timed.change:
                notes[timed.id] = f"was not timed: {timed.reason}"
                continue
            seconds, first = timed.seconds, self._first_timed(timed)
            if first and first.result.seconds:
                seconds = first.result.seconds * (1 + timed.change.estimate)
                against_first[timed.id] = Interval(timed.change.estimate, timed.change.low, timed.change.high)
            rate = replace(timed, verdict=None, reason=None, change=None, against=None)  # no count has it
            results[timed.id] = with_seconds(results.get(timed.id, rate), seconds)
        return against_first

    def _may_differ(self, result: Result) -> bool:
        if not (earlier := self._earlier(result)):
            return False
        before = earlier[-1].result
        tolerance = self._limits.tolerance if result.tolerance is None else result.tolerance
        if result.seconds and before.seconds and abs(result.seconds / before.seconds - 1) > tolerance:
            return True
        if result.work and self.work_change(result, before).verdict in ("more", "less"):
            return True
        memory = MemoryChange(MemoryFigures.stored_in(result), MemoryFigures.stored_in(before), tolerance)
        return memory.verdict in ("larger", "smaller")

    def _compared(self, bases: Mapping[str, str | None], commit: str, limits: Limits) -> Iterator[Result]:
        """Compare each benchmark with its own base."""
        for base in filter(None, dict.fromkeys(bases.values())):
            benchmarks = [name for name in bases if bases[name] == base]
            yield from self._commits.compare(base, commit, limits, benchmarks).values()

    def _earlier(self, result: Result) -> list[Past]:
        points = self.points.get(result.id, [])
        last = points[-1].result if points else result
        return points if (last.workload, last.device) == (result.workload, result.device) else []

    def _first_timed(self, result: Result) -> Past | None:
        return next((point for point in self._earlier(result) if point.result.seconds), None)

    def _date(self, commit: str) -> str:
        """Reports order runs by their dates, and a commit's may lie before its parent's."""
        seconds = int(self._commits.repository.describe(commit, "%ct"))
        date = min(datetime.fromtimestamp(seconds, UTC), datetime.now(UTC))
        if self.measured:
            date = max(date, parse_time(self.measured[-1].run.time) + timedelta(seconds=1))
        return date.isoformat()
