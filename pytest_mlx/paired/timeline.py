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
from pytest_mlx.report.wording import describe, explain, plain, worded
from pytest_mlx.report.work_text import describe_unknown
from pytest_mlx.results.measurement import Measurement, to_results
from pytest_mlx.results.records import Finding, Past, Result, Run, parse_time


@dataclass(frozen=True)
class Measured:
    """One commit of a timeline."""

    run: Run  # dated like the commit
    notes: dict[str, str]  # by test or benchmark: what stays unknown, and why
    follows: dict[str, str | None]  # by benchmark: the commit that it was held against


def is_step(findings: Sequence[Finding]) -> bool:
    return any(finding.is_step for finding in findings)


class Timeline:
    def __init__(self, commits: Commits) -> None:
        self._commits = commits
        self.measured: list[Measured] = []
        self.points: dict[str, list[Past]] = {}  # by benchmark
        self._counted: dict[tuple[str | None, str], Measurement] = {}  # by commit and benchmark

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
        results, follows = {}, self.last_commits()
        suspects: dict[str, str | None] = {}  # each with the commit to compare it with
        for now in counted:
            result = with_edits(to_results(now)[0], self._commits.repository)
            results[now.id] = replace(result, tolerance=now.tolerance)
            if now.shared_code:
                notes[now.id] = describe(
                    Finding("comparison", "unknown", why="same_code", details=now.shared_code)
                )
            # A commit that an earlier run has measured has left no output, so it is compared directly.
            before = self._counted.pop((follows.get(now.id), now.id), None)
            self._counted[commit, now.id] = now
            if now.id in follows and (not before or self._may_differ(now, before)):
                suspects[now.id] = follows[now.id]

        if self._commits.limits.timed:
            self._add_times(commit, results, notes)
        for name in results.keys() & follows.keys():
            seconds, last = results[name].seconds, self.points[name][-1].result.seconds
            owner = results[results[name].rate_of or name]
            if seconds and last and abs(seconds / last - 1) > (owner.tolerance or 0):
                suspects[owner.id] = follows[name]

        for result in self._compared(suspects, commit):
            if not result.against:
                notes[result.id] = f"could not tell whether it changed: {why_uncompared(result)}"
            elif first_look := results.get(result.id):
                results[result.id] = _with_seconds(
                    replace(result, tolerance=first_look.tolerance), first_look.seconds
                )
                if is_step(result.findings):
                    notes.pop(result.id, None)
                for finding in result.findings:
                    if finding.status in ("inconclusive", "unknown"):
                        why = describe(finding).splitlines()[0]
                        notes.setdefault(result.id, f"could not tell whether it changed: {why}")
        for result in results.values():
            if result.work and not result.work.knows("bytes"):
                notes.setdefault(result.id, describe_unknown(result.work) or "")
        return Measured(replace(run, results=tuple(results.values())), notes, follows)

    def _add_times(self, commit: str, results: dict[str, Result], notes: dict[str, str]) -> None:
        """Give each result its time at the speed that the machine had at the first commit."""
        # The first commit takes turns with itself, so that its time is of the same kind as the others.
        bases = {name: first.run.commit if (first := self._first_timed(name)) else commit for name in results}
        for timed in self._compared(bases, commit, fewest_pairs=True):
            if not timed.change:
                notes[timed.id] = f"was not timed: {why_uncompared(timed)}"
                continue
            seconds, first = timed.seconds, self._first_timed(timed.id)
            if first and first.result.seconds:
                seconds = first.result.seconds * (1 + timed.change.estimate)
            rate = worded(replace(timed, findings=(), against=None))  # no count has it
            results[timed.id] = _with_seconds(results.get(timed.id, rate), seconds)

    def _may_differ(self, now: Measurement, before: Measurement) -> bool:
        weights = weights_for(now.device, self._commits.run.hardware)
        findings = judge([now], [before], Policy(weights, compare_pairs, work_tolerance=SMALLEST_WORK_STEP))
        is_unknown = any(one.status == "unknown" for one in judge_outputs([now], [before]))
        return now.device != before.device or is_step(findings) or is_unknown

    def _compared(
        self, bases: Mapping[str, str | None], commit: str, fewest_pairs: bool = False
    ) -> Iterator[Result]:
        """Compare each benchmark with its own base."""
        for base in filter(None, dict.fromkeys(bases.values())):
            benchmarks = [name for name in bases if bases[name] == base]
            yield from self._commits.compare(base, commit, benchmarks, fewest_pairs)

    def _first_timed(self, benchmark: str) -> Past | None:
        return next((point for point in self.points.get(benchmark, ()) if point.result.seconds), None)

    def _date(self, commit: str) -> str:
        """Reports order runs by their dates, and a commit's may lie before its parent's."""
        seconds = int(self._commits.repository.describe(commit, "%ct"))
        date = min(datetime.fromtimestamp(seconds, UTC), datetime.now(UTC))
        if self.measured:
            date = max(date, parse_time(self.measured[-1].run.time) + timedelta(seconds=1))
        return date.isoformat()


def why_uncompared(result: Result) -> str:
    return "; ".join(plain(explain(result.findings))) or "a side lacks this rate"


def _with_seconds(result: Result, seconds: float | None) -> Result:
    """Its turns were taken at another speed of the machine, so they go."""
    per_second = 1 / seconds if seconds and result.rate_of else None
    return replace(result, seconds=seconds, samples=(), items_per_second=per_second)
