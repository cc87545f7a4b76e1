"""Measuring a line of commits, the oldest first.

Each commit gets a cheap look: one count and, if it is timed, the fewest pairs against the first commit.
Where that suggests a step, the two commits around it are compared directly, and only that gives a verdict.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from pytest_mlx.bench.edits import with_edits
from pytest_mlx.judge.pairs import compare_pairs
from pytest_mlx.judge.trends import SMALLEST_WORK_STEP
from pytest_mlx.judge.verdicts import Policy, judge, judge_outputs
from pytest_mlx.judge.work import weights_for
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.driver import Limits
from pytest_mlx.report.wording import describe, explain, plain, worded
from pytest_mlx.report.work_text import describe_unknown
from pytest_mlx.results.measurement import Measurement, to_results
from pytest_mlx.results.records import Change, Finding, Past, Result, Run, parse_time


@dataclass(frozen=True)
class Measured:
    """One commit of a timeline."""

    run: Run  # dated like the commit
    notes: dict[str, str]  # by test or benchmark: what stays unknown, and why
    against_first: dict[str, Change]  # by benchmark: the change in time
    follows: dict[str, str | None]  # by benchmark: the commit that it was held against


def is_step(findings: Sequence[Finding]) -> bool:
    return any(finding.is_step for finding in findings)


class Timeline:
    def __init__(self, commits: Commits, limits: Limits, tolerance: float) -> None:
        self._commits, self._limits, self._tolerance = commits, limits, tolerance
        self.measured: list[Measured] = []
        self.points: dict[str, list[Past]] = {}  # by benchmark
        self._counted: dict[tuple[str | None, str], Measurement] = {}  # by commit too; outputs are not stored

    def add(self, measured: Measured) -> None:
        self.measured.append(measured)
        for result in measured.run.results:
            self.points.setdefault(result.id, []).append(Past(result, measured.run))

    def last_commits(self) -> dict[str, str | None]:
        return {name: points[-1].run.commit for name, points in self.points.items()}

    def measure(self, commit: str) -> Measured:
        """Measure the commit that follows those that have been added."""
        run = replace(self._commits.run, commit=commit, branch=None, dirty=False, time=self._date(commit))
        counted, errors = self._commits.count(commit)
        notes = {test: f"did not run: {error}" for test, error in errors.items()}
        results = {}
        for measured in counted:
            result = with_edits(to_results(measured)[0], self._commits.repository)
            results[result.id] = replace(result, tolerance=measured.tolerance)
            if measured.shared_code:
                notes[result.id] = describe(
                    Finding("comparison", "unknown", why="same_code", details=measured.shared_code)
                )
        against_first = self._add_times(commit, results, notes) if self._limits.timed else {}

        follows = self.last_commits()
        suspects = {
            one.rate_of or one.id: follows[one.id]
            for one in results.values()
            if self._may_differ(Past(one, run))
        }
        for now in counted:
            before = self._counted.pop((follows.get(now.id), now.id), None)
            self._counted[commit, now.id] = now
            # After an interruption the last commit's output is gone, so the two are compared directly.
            if now.output and now.id in follows and (not before or _differ(now, before)):
                suspects[now.id] = follows[now.id]
        for result in self._compared(suspects, commit, self._limits):
            if not result.against:
                notes[result.id] = f"could not tell whether it changed: {why_uncompared(result)}"
            elif result.id in results:
                results[result.id] = _with_seconds(
                    replace(result, tolerance=results[result.id].tolerance), results[result.id].seconds
                )
                if is_step(result.findings):
                    notes.pop(result.id, None)
                for finding in result.findings:
                    if finding.status in ("inconclusive", "unknown"):
                        notes.setdefault(
                            result.id,
                            f"could not tell whether it changed: {describe(finding).splitlines()[0]}",
                        )
        for result in results.values():
            if result.work and not result.work.knows("bytes"):
                notes.setdefault(result.id, describe_unknown(result.work) or "")
        return Measured(replace(run, results=tuple(results.values())), notes, against_first, follows)

    def counts_between(self, now: Past, before: Past) -> list[Finding]:
        """Return the findings on work and memory."""
        after, base = (
            [replace(Measurement.stored(one, self._tolerance), samples=())] for one in (now, before)
        )
        weights = weights_for(now.result.device, now.run.hardware)
        return judge(after, base, Policy(weights, compare_pairs, work_tolerance=SMALLEST_WORK_STEP))

    def _add_times(self, commit: str, results: dict[str, Result], notes: dict[str, str]) -> dict[str, Change]:
        """Give each result its time at the speed that the machine had at the first commit."""
        # The first commit takes turns with itself, so that its time is of the same kind as the others.
        bases = {name: first.run.commit if (first := self._first_timed(name)) else commit for name in results}
        against_first = {}
        for timed in self._compared(bases, commit, replace(self._limits, seconds=0)):
            if not timed.change:
                notes[timed.id] = f"was not timed: {why_uncompared(timed)}"
                continue
            seconds, first = timed.seconds, self._first_timed(timed.id)
            if first and first.result.seconds:
                seconds = first.result.seconds * (1 + timed.change.estimate)
                against_first[timed.id] = timed.change
            rate = worded(replace(timed, findings=(), against=None))  # no count has it
            results[timed.id] = _with_seconds(results.get(timed.id, rate), seconds)
        return against_first

    def _may_differ(self, now: Past) -> bool:
        if now.result.id not in self.points:
            return False
        result, before = now.result, self.points[now.result.id][-1]
        tolerance = self._tolerance if result.tolerance is None else result.tolerance
        if (
            result.seconds
            and before.result.seconds
            and abs(result.seconds / before.result.seconds - 1) > tolerance
        ):
            return True
        return result.device != before.result.device or is_step(self.counts_between(now, before))

    def _compared(self, bases: Mapping[str, str | None], commit: str, limits: Limits) -> Iterator[Result]:
        """Compare each benchmark with its own base."""
        for base in filter(None, dict.fromkeys(bases.values())):
            benchmarks = [name for name in bases if bases[name] == base]
            yield from self._commits.compare(base, commit, limits, benchmarks).values()

    def _first_timed(self, benchmark: str) -> Past | None:
        return next((point for point in self.points.get(benchmark, ()) if point.result.seconds), None)

    def _date(self, commit: str) -> str:
        """Reports order runs by their dates, and a commit's may lie before its parent's."""
        seconds = int(self._commits.repository.describe(commit, "%ct"))
        date = min(datetime.fromtimestamp(seconds, UTC), datetime.now(UTC))
        if self.measured:
            date = max(date, parse_time(self.measured[-1].run.time) + timedelta(seconds=1))
        return date.isoformat()


def _differ(now: Measurement, before: Measurement) -> bool:
    return any(one.status not in ("same", "absent") for one in judge_outputs([now], [before]))


def why_uncompared(result: Result) -> str:
    return "; ".join(plain(explain(result.findings))) or "a side lacks this rate"


def _with_seconds(result: Result, seconds: float | None) -> Result:
    """Its turns were taken at another speed of the machine, so they go."""
    per_second = 1 / seconds if seconds and result.rate_of else None
    return replace(result, seconds=seconds, samples=(), items_per_second=per_second)
