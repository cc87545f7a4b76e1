"""The one driver of --mlx-against, timeline and bisect: pairs of fresh processes, until all is decided."""

import contextlib
import itertools
import math
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_mlx.bench.environment import publishable
from pytest_mlx.judge.pairs import MIN_PAIRS, compare_pairs, log_ratios
from pytest_mlx.judge.verdicts import Policy, judge
from pytest_mlx.judge.work import weights_for
from pytest_mlx.measure.stopping import rounded
from pytest_mlx.paired import turns
from pytest_mlx.paired.messages import Collected, Finished, Offer, RunTest, Side
from pytest_mlx.paired.process import SideError, WorkerProcess
from pytest_mlx.progress import Progress
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.measurement import Measurement, rate_name, to_results, workload_differences
from pytest_mlx.results.records import BETTER, COMPARED, WORSE, Against, Finding, Result

# A count or a memory figure has no noise unless it depends on data that no seed reaches, so a second process
# confirms a failure. If a side's own differ, by chance all of its lie above the other's once in 12,870 at most.
PROCESSES_TO_CONFIRM, MOST_PROCESSES = 2, 8


@dataclass(frozen=True)
class Limits:
    seconds: float  # for pairs beyond the first MIN_PAIRS
    timed: bool = True
    by_call: bool = True  # False if the sides must never be alive at once
    profile: bool = False  # whether every benchmark is profiled, and not only one that looks slower
    held_bytes: int = 0  # what this process holds of the device's memory
    fail_on: frozenset[str] = frozenset()
    work_tolerance: float | None = None
    tolerances: Mapping[str, float] = field(default_factory=dict)  # the base's own, where it has borrowed
    is_judged: Callable[[str], bool] = lambda benchmark: True


@dataclass
class Evidence:
    """What the pairs so far have measured of one benchmark."""

    id: str
    test: str
    now: list[Measurement] = field(default_factory=list)  # one for each pair
    base: list[Measurement] = field(default_factory=list)
    gap: Finding | None = None  # why the last pair could not compare it
    output: str | None = None  # of the side that did not finish it
    apart: bool = False  # whether it did not fit in memory twice


class Driver:
    """An error in a side that has borrowed its benchmarks costs only the tests concerned."""

    def __init__(
        self,
        base: Side,
        change: Side,
        start: Callable[[Side], WorkerProcess],
        limits: Limits,
        progress: Progress,
    ) -> None:
        self.base, self.change = base, change
        self.benchmarks: dict[str, Evidence] = {}  # the change's
        self.collected: dict[Side, Collected] = {}
        self.first: dict[Side, dict[str, Offer]] = {base: {}, change: {}}  # each benchmark's first offer
        self.failures: dict[tuple[Side, str], str | None] = {}  # by test
        self.skips: dict[tuple[Side, str], str | None] = {}
        self.has_crashed = False
        self.seconds_left = limits.seconds
        self._start, self._limits, self._progress = start, limits, progress
        self._number = 1  # of the current pair
        self._offers: dict[tuple[Side, str], Measurement] = {}  # by benchmark, in the current pair
        self._too_large: set[str] = set()  # tests that cannot be in memory twice
        self._wanted: list[Evidence] = []
        self._long: dict[str, bool] = {}

    def run(self, tests: Sequence[str]) -> None:
        """Measure every benchmark of these tests. Raises SideError."""
        deadline = math.inf
        for self._number in itertools.count(1):
            before = {evidence.id: len(evidence.now) for evidence in self._wanted}
            self._pair([self.change, self.base] if self._number % 2 else [self.base, self.change], tests)
            if self._number == 1:
                self._wanted = list(self.benchmarks.values())
            for evidence in self._wanted:
                if len(evidence.now) == before.get(evidence.id, 0) and not self._must_wait(evidence):
                    self._find_gap(evidence)
            if self._number == MIN_PAIRS:
                deadline = time.monotonic() + self._limits.seconds
            self.seconds_left = max(0.0, min(self._limits.seconds, deadline - time.monotonic()))
            self._wanted = list(filter(self._needs_pair, self._wanted))
            if not self._wanted:
                return
            tests = list(dict.fromkeys(evidence.test for evidence in self._wanted))

    def count(self, tests: Sequence[str]) -> list[Measurement]:
        """Measure only the change, in one process, and in another after a crash."""
        return list(self._alone(self.change, tests).values())

    def evidence(self, benchmark: str, test: str) -> Evidence:
        """Return what is known of a benchmark, even of one that no worker has reached."""
        if benchmark not in self.benchmarks:
            self._find_gap(self.benchmarks.setdefault(benchmark, Evidence(benchmark, test)))
        return self.benchmarks[benchmark]

    def judge(self, now: Sequence[Measurement], base: Sequence[Measurement]) -> list[Finding]:
        weights = weights_for(now[0].device, self.collected[self.change].hardware)
        return judge(
            now, base, Policy(weights, compare_pairs, self._limits.fail_on, self._limits.work_tolerance)
        )

    def results(self, evidence: Evidence) -> list[Result]:
        """Return a compared benchmark's rows, with the change's turns in all pairs as its samples."""
        now, base = evidence.now, evidence.base
        findings = self.judge(now, base)
        if evidence.apart and self._limits.by_call:
            findings.append(Finding("note", "apart"))
        pooled = replace(
            now[0],
            samples=tuple(rounded(seconds) for one in now for seconds in one.samples),
            rates={
                name: tuple(rounded(seconds) for one in now for seconds in one.rates[name])
                for name in now[0].rates
            },
            unevaluated=any(one.unevaluated for one in now),
            profile=next((one.profile for one in now if one.profile), None),
        )
        return [replace(row, against=self._against(row, evidence)) for row in to_results(pooled, findings)]

    def is_edited(self, base: Measurement, change: Measurement) -> bool:
        """Return whether the sides have different versions of the benchmark itself."""
        return not self.base.borrowed and (base.code != change.code or bool(change.shared_code))

    def ending(self, side: Side, test: str) -> str | None:
        return self.failures.get((side, test)) or self.skips.get((side, test))

    def _against(self, row: Result, evidence: Evidence) -> Against:
        side, now, base = self.base, evidence.now, evidence.base
        against = Against(side.commit, base[0].versions, side.python, borrowed=bool(side.borrowed))
        change = next((finding.interval for finding in row.findings if finding.interval), None)
        if not (change and row.seconds):
            return against
        if row.rate_of:
            now, base = ([one.of_rate(rate_name(row)) for one in side] for side in (now, base))
        return replace(
            against,
            seconds=row.seconds / (1 + (change.estimate if change.median is None else change.median)),
            ratios=tuple(map(math.exp, log_ratios(now, base, change.statistic))),
            profile=None if row.rate_of else next((one.profile for one in base if one.profile), None),
        )

    def _needs_pair(self, evidence: Evidence) -> bool:
        if evidence.gap or not self._limits.is_judged(evidence.id):
            return False
        if len(evidence.now) < (MIN_PAIRS if self._limits.timed else 1) or self._needs_confirming(evidence):
            return True
        findings = self.judge(evidence.now, evidence.base)
        # More work fails a test unless the timing rules out a slowdown, which "same" alone does not.
        has_more_work = any(finding.status == "more" and finding.fails for finding in findings)
        undecided = ("inconclusive", "same") if has_more_work else ("inconclusive",)
        return self.seconds_left > 0 and any(
            one.status in (undecided if one.metric == "time" else ("inconclusive",)) for one in findings
        )

    def _needs_confirming(self, evidence: Evidence) -> bool:
        """Return whether work and memory are to be measured once more."""
        now, base = (
            [replace(one, samples=()) for one in side if one.work] for side in (evidence.now, evidence.base)
        )
        if not now:
            return True
        if not any(finding.is_regression for finding in self.judge(now, base)):
            return False
        repeats = (self.judge([one], side[:1]) for side in (now, base) for one in side[1:])
        varies = any(
            one.status in (*WORSE, *BETTER) for one in itertools.chain(*repeats) if one.metric in COMPARED
        )
        return len(now) < (MOST_PROCESSES if varies else PROCESSES_TO_CONFIRM)

    def _needs_explaining(self, evidence: Evidence) -> bool:
        """Profiles take calls, so they wait for a sign of a slowdown, and a pair that can decide."""
        now = evidence.now
        if len(now) < MIN_PAIRS - 1 or not now[0].samples or any(one.functions is not None for one in now):
            return False
        return (
            self._limits.profile
            or statistics.fmean(log_ratios(now, evidence.base, "mean")) > now[0].tolerance / 2
        )

    def _pair(self, order: list[Side], tests: Sequence[str]) -> None:
        self._offers.clear()
        remaining = [test for test in tests if self._limits.by_call and test not in self._too_large]
        while remaining:
            try:
                self._together(order, remaining)
            except turns.TooLargeError:
                # Before both have collected, it is what the test modules load that does not fit.
                self._too_large.update(remaining[:1] if len(self.collected) == 2 else remaining)
                remaining = [test for test in remaining if test not in self._too_large]
            except SideError as error:
                remaining = self._without_failed(error, remaining)
        apart = [test for test in tests if not self._limits.by_call or test in self._too_large]
        if apart or not tests:  # with no tests, what the sides collect still shows which were dropped
            found = {side: self._alone(side, apart) for side in order}
            for benchmark in found[self.change].keys() & found[self.base].keys():
                self._add({side: found[side][benchmark] for side in order}, apart=True)

    def _together(self, order: list[Side], remaining: list[str]) -> None:
        """Run tests with both workers alive, and take each off `remaining` once it is done."""
        with contextlib.ExitStack() as stack:
            workers: list[WorkerProcess] = []
            for side in order:
                workers.append(stack.enter_context(self._start(side)))
                if len(self.collected) < 2 and side == order[0]:  # can a second one start at all?
                    self._greet(workers[0], remaining)
                    turns.check_room(workers[0].collected.room, 0, self._limits.held_bytes)
            for worker in workers:
                self._greet(worker, remaining)
            while remaining:
                for measured in self._run_test(workers, remaining):
                    self._add(measured, apart=False)
                del remaining[0]

    def _alone(self, side: Side, tests: Sequence[str]) -> dict[str, Measurement]:
        """Run tests in one worker while the other does not exist."""
        found, remaining = dict[str, Measurement](), list(tests)
        while True:
            try:
                with self._start(side) as worker:
                    self._greet(worker, remaining)
                    while remaining:
                        found |= {one[side].id: one[side] for one in self._run_test([worker], remaining)}
                        del remaining[0]
            except SideError as error:
                remaining = self._without_failed(error, remaining)
            if not remaining:
                return found

    def _run_test(self, workers: list[WorkerProcess], remaining: list[str]) -> list[dict[Side, Measurement]]:
        """Run the next test, and return the measurements of each benchmark at which all the workers meet."""
        test, leaving = remaining[0], workers
        found: list[dict[Side, Measurement]] = []
        self._say(test)
        while True:
            for worker in leaving:
                reply = worker.ask(self._command(worker.side, remaining))
                self._hear(worker, test)
                for other in workers:
                    if other is not worker and isinstance(reply, Offer):
                        turns.check_room(reply.room, other.held_bytes, self._limits.held_bytes)
            offers = {worker: worker.state for worker in workers if isinstance(worker.state, Offer)}
            ids = [offer.measured.id for offer in offers.values()]
            if not offers:
                return found
            if ids.count(ids[0]) < len(workers):
                # The sides' benchmarks differ in number or order. The one that has waited longest keeps waiting.
                leaving = [max(offers, key=lambda worker: self._pairs_so_far(offers[worker].measured.id))]
                continue
            if len(workers) == 1 or self._is_comparable(ids[0]):
                explain = ids[0] in self.benchmarks and self._needs_explaining(self.benchmarks[ids[0]])
                found += filter(None, [turns.measure(offers, explain)])
            leaving = [worker for worker in workers if worker.state is offers[worker]]  # or a call has raised
            for worker in workers:
                self._hear(worker, test)

    def _command(self, side: Side, remaining: list[str]) -> RunTest:
        test, wanted = remaining[0], {evidence.id: evidence for evidence in self._wanted}
        earlier = {
            name: offer for name, offer in self.first[side].items() if self._number > 1 and is_of(test, name)
        }
        unwanted = earlier.keys() - wanted.keys()
        known = {
            name: offer
            for name, offer in earlier.items()
            if name in unwanted or not self._needs_confirming(wanted[name])
        }
        return RunTest(test, remaining[1] if remaining[1:] else None, known, unwanted, self._long)

    def _hear(self, worker: WorkerProcess, test: str) -> None:
        side, state = worker.side, worker.state
        if isinstance(state, Finished):
            self.failures[side, test], self.skips[side, test] = state.failure, state.skipped
        elif isinstance(state, Offer):
            benchmark = state.measured.id
            self._offers[side, benchmark] = state.measured
            self._long.setdefault(benchmark, state.long)
            self.first[side].setdefault(benchmark, state)
            if side == self.change and self._number == 1:
                self.benchmarks.setdefault(benchmark, Evidence(benchmark, test))

    def _say(self, test: str) -> None:
        title = f"pair {self._number}"
        if self._limits.timed and self._number <= MIN_PAIRS:
            title += f" of at least {MIN_PAIRS}"
        elif self._limits.timed:
            title += f" (inconclusive; up to {self.seconds_left:.0f} s left)"
        self._progress.note(f"{title}: {one_line(test)}", at_once=not self._offers)

    def _without_failed(self, error: SideError, remaining: list[str]) -> list[str]:
        if not error.side.borrowed:
            raise error
        self.has_crashed = True
        failed = [error.test] if error.test else remaining
        self.failures.update({(error.side, test): str(error) for test in failed})
        return [test for test in remaining if test not in failed]

    def _greet(self, worker: WorkerProcess, remaining: list[str]) -> None:
        """Wait for a worker's tests, and leave in `remaining` those that no side is known to lack."""
        self.collected[worker.side] = collected = worker.collected
        for test in remaining:
            self.failures[worker.side, test] = collected.error_of(test)
        known = [set(side.tests) for side in self.collected.values()]
        remaining[:] = [test for test in remaining if all(test in side for side in known)]

    def _pairs_so_far(self, benchmark: str) -> int:
        return len(self.benchmarks[benchmark].now) if benchmark in self.benchmarks else 0

    def _is_comparable(self, benchmark: str) -> bool:
        base, change = (self._offers.get((side, benchmark)) for side in (self.base, self.change))
        if not (base and change) or base.device != change.device:
            return False
        return base.workload == change.workload or not self.is_edited(base, change)

    def _add(self, measured: dict[Side, Measurement], apart: bool) -> None:
        change, base = measured[self.change], measured[self.base]
        if change.id in self.benchmarks and self._is_comparable(change.id):
            evidence = self.benchmarks[change.id]
            tolerance = self._limits.tolerances.get(change.id, base.tolerance)
            evidence.now.append(change)
            evidence.base.append(replace(base, tolerance=tolerance))
            evidence.apart |= apart

    def _must_wait(self, evidence: Evidence) -> bool:
        """Return whether a benchmark had to give way to another, because the sides order them differently."""
        failed = any(self.failures.get((side, evidence.test)) for side in (self.base, self.change))
        rivals = sum(other.test == evidence.test for other in self.benchmarks.values())
        return (
            not failed
            and self._is_comparable(evidence.id)
            and self._number < rivals * (len(evidence.now) + 1)
        )

    def _find_gap(self, evidence: Evidence) -> None:
        """Note why the last pair could not compare a benchmark."""
        test, sides = evidence.test, (self.base, self.change)
        base, change = (self._offers.get((side, evidence.id)) for side in sides)
        has_test = {side: side in self.collected and test in self.collected[side].tests for side in sides}
        base_has_failed = self.failures.get((self.base, test)) and (
            change or not self.ending(self.change, test)
        )
        is_new = change or (has_test[self.change] and not has_test[self.base])
        if base and change and base.device != change.device and not self.is_edited(base, change):
            devices = (str(change.device), str(base.device))
            evidence.gap = Finding("comparison", "unknown", fails=True, why="other_device", details=devices)
        elif base and change and not self._is_comparable(evidence.id):
            evidence.gap = Finding("gate", "workload", details=workload_differences(base, change))
        elif is_new and not (base_has_failed or base or evidence.now):
            skipped = self.skips.get((self.base, test))
            details = (publishable(skipped, self.base.tree),) if skipped else ()
            evidence.gap = Finding("note", "base_skipped" if skipped else "absent", details=details)
        else:
            side = self.base if base_has_failed or (change and not base) else self.change
            evidence.output = self.ending(side, test)
            error = last_error(evidence.output or "the test does not reach it", side)
            evidence.gap = Finding("note", "cannot_run", details=(side.name, error))


def last_error(output: str, side: Side) -> str:
    """Return the line of pytest's output that names the last exception; failing that, its first line."""
    errors = re.findall(r"^E +([\w.]+(?:Error|Exception)\b.*)", output, re.MULTILINE)
    lines = errors[-1:] or re.findall(r"^E +(.+)", output, re.MULTILINE) or [output]
    return publishable(lines[0], side.tree).removesuffix(" Its output:")


def is_of(test: str, benchmark: str) -> bool:
    return f"{benchmark}::".startswith(f"{test}::")
