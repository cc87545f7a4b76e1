"""The one driver of --mlx-against, timeline and bisect: pairs of fresh processes, until all is decided."""

import contextlib
import itertools
import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from pytest_mlx.bench.environment import publishable
from pytest_mlx.bench.vanished import is_of
from pytest_mlx.judge.outputs import edited_tolerance
from pytest_mlx.judge.pairs import MIN_PAIRS, compare_pairs, log_ratios
from pytest_mlx.judge.trends import SMALLEST_WORK_STEP
from pytest_mlx.judge.verdicts import Policy, judge, judge_outputs
from pytest_mlx.judge.work import weights_for
from pytest_mlx.measure.stopping import rounded
from pytest_mlx.paired import turns
from pytest_mlx.paired.messages import Collected, Finished, Offer, RunTest, Side
from pytest_mlx.paired.process import SideError, WorkerProcess
from pytest_mlx.paired.sides import Invocation
from pytest_mlx.progress import Progress
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.measurement import Measurement, rate_name, to_results, workload_differences
from pytest_mlx.results.outputs import UNCHECKED
from pytest_mlx.results.records import Against, Finding, Result, selects

# A count or a memory figure has no noise unless it depends on data that no seed reaches, so a second process
# confirms a failure. By chance, all of one side's lie above the other's once in 12,870 at most.
PROCESSES_TO_CONFIRM, MOST_PROCESSES = 2, 8


@dataclass(frozen=True)
class Limits:
    seconds: float  # for pairs beyond the first MIN_PAIRS
    timed: bool = True
    by_call: bool = True  # False if the sides must never be alive at once
    profile: bool = False  # whether every benchmark is profiled, and not only one that looks slower
    held_bytes: int = 0  # what this process holds of the device's memory
    fail_on: frozenset[str] = frozenset()
    finds_steps: bool = False  # whether any change counts, either way, and not only a regression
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


class Driver:
    """An error in a side that has borrowed its benchmarks costs only the tests concerned."""

    def __init__(
        self, base: Side, change: Side, invocation: Invocation, limits: Limits, progress: Progress
    ) -> None:
        self.base, self.change = base, change
        self.benchmarks: dict[str, Evidence] = {}  # the change's
        self.collected: dict[Side, Collected] = {}
        self.first: dict[Side, dict[str, Offer]] = {base: {}, change: {}}  # each benchmark's first offer
        self.failures: dict[tuple[Side, str], str | None] = {}  # by test
        self.skips: dict[tuple[Side, str], str | None] = {}
        self.has_crashed = False
        self.seconds_left = limits.seconds
        # Their tolerances apply. They are another driver's, if the base has borrowed.
        self.originals = self.first[base]
        self._invocation = replace(invocation, options={**invocation.options, "count_only": not limits.timed})
        self._limits, self._progress = limits, progress
        self._number = 1  # of the current pair
        # By side and benchmark, in the current pair: as it was offered, and once it has had its turns.
        self._offers: dict[tuple[Side, str], Measurement] = {}
        self._taken: dict[tuple[Side, str], Measurement] = {}
        self._apart: set[str] = set()  # tests for which the sides cannot be alive at once
        self._wanted: dict[str, Evidence] = {}
        self._long: dict[str, bool] = {}

    def run(self, tests: Sequence[str]) -> None:
        """Measure every benchmark of these tests. Raises SideError."""
        deadline = math.inf
        while True:
            self._pair(tests)
            if self._number == MIN_PAIRS:
                deadline = time.monotonic() + self.seconds_left
            self.seconds_left = min(self.seconds_left, deadline - time.monotonic())
            self._wanted = {name: one for name, one in self._wanted.items() if self._needs_pair(one)}
            if not self._wanted:
                return
            tests = list(dict.fromkeys(evidence.test for evidence in self._wanted.values()))
            self._number += 1

    def count(self, tests: Sequence[str]) -> list[Measurement]:
        """Measure only the change, in one process, and in another after a crash."""
        self._run_tests([self.change], list(tests))
        return list(self._taken.values())

    def evidence(self, benchmark: str, test: str) -> Evidence:
        """Return what is known of a benchmark, even of one that no worker has reached."""
        if benchmark not in self.benchmarks:
            self._find_gap(self.benchmarks.setdefault(benchmark, Evidence(benchmark, test)))
        return self.benchmarks[benchmark]

    def judge(self, now: Sequence[Measurement], base: Sequence[Measurement]) -> list[Finding]:
        weights = weights_for(now[0].device, self._invocation.hardware[self.change.python])
        work_tolerance = SMALLEST_WORK_STEP if self._limits.finds_steps else None
        return judge(now, base, Policy(weights, compare_pairs, self._limits.fail_on, work_tolerance))

    def has_regression(self, evidence: Evidence) -> bool:
        return any(finding.is_regression for finding in self.judge(evidence.now, evidence.base))

    def results(self, evidence: Evidence, notes: Iterable[Finding] = ()) -> list[Result]:
        """Return a compared benchmark's rows, with the change's turns in all pairs as its samples."""
        now, base = evidence.now, evidence.base
        findings = [*self.judge(now, base), *notes]
        if now[0].output and base[0].output:
            findings += edited_tolerance(now[0].output, base[0].output)
        if evidence.test in self._apart:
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
        if self._needs_confirming(evidence) or _unlocated(evidence):
            return True
        if self._limits.timed and len(evidence.now) < MIN_PAIRS:
            return True
        findings = self.judge(evidence.now, evidence.base)
        # More work fails a test unless the timing rules out a slowdown, which "same" alone does not.
        is_same = any((one.metric, one.status) == ("time", "same") for one in findings)
        return self.seconds_left > 0 and any(
            one.status == "inconclusive" or (is_same and one.status == "more" and one.fails)
            for one in findings
        )

    def _needs_confirming(self, evidence: Evidence) -> bool:
        """Return whether work and memory are to be measured once more."""
        now, base = (
            [replace(one, samples=(), output=None) for one in side if one.work]
            for side in (evidence.now, evidence.base)
        )
        if not any(
            one.is_step if self._limits.finds_steps else one.is_regression for one in self.judge(now, base)
        ):
            return False
        repeats = (self.judge([one], side[:1]) for side in (now, base) for one in side[1:])
        varies = any(finding.is_step for finding in itertools.chain(*repeats))
        return len(now) < (MOST_PROCESSES if varies else PROCESSES_TO_CONFIRM)

    def _needs_explaining(self, benchmark: str) -> bool:
        """Profiles take calls, so they wait for a sign of a slowdown, and a pair that can decide."""
        if self._number < MIN_PAIRS or not self._limits.timed:
            return False
        now, base = self._wanted[benchmark].now, self._wanted[benchmark].base
        if any(one.functions is not None for one in now):
            return False
        return self._limits.profile or statistics.fmean(log_ratios(now, base, "mean")) > now[0].tolerance / 2

    def _pair(self, tests: Sequence[str]) -> None:
        order = [self.change, self.base] if self._number % 2 else [self.base, self.change]
        self._offers.clear()
        self._taken.clear()
        if together := [test for test in tests if self._limits.by_call and test not in self._apart]:
            self._run_tests(order, together)
        apart = [test for test in tests if not self._limits.by_call or test in self._apart]
        if apart or not tests:  # with no tests, what the sides collect still shows which were dropped
            for side in order:
                self._run_tests([side], list(apart))
        if self._number == 1:
            self._wanted = dict(self.benchmarks)
        for name, evidence in self._wanted.items():
            base, change = (self._taken.get((side, name)) for side in (self.base, self.change))
            if base and change and self._is_comparable(name):
                evidence.now.append(change)
                own = self.originals[name].measured if name in self.originals else base
                evidence.base.append(_with_tolerances(base, own))
            else:
                self._find_gap(evidence)

    def _run_tests(self, sides: list[Side], remaining: list[str]) -> None:
        """Run tests with a worker for each of these sides, and with new ones after a crash."""
        while True:
            try:
                with contextlib.ExitStack() as stack:
                    workers: list[WorkerProcess] = []
                    for side in sides:
                        if workers and len(self.collected) < 2:  # can a second one start at all?
                            self._greet(workers[0], remaining)
                            turns.check_room(workers[0].collected.room, 0, self._limits.held_bytes)
                        workers.append(stack.enter_context(self._start(side)))
                    for worker in workers:
                        self._greet(worker, remaining)
                    while remaining:
                        self._run_test(workers, remaining)
                        del remaining[0]
                return
            except turns.NotTogetherError:
                # Before both have collected, it is what the test modules load that does not fit.
                failed = remaining[:1] if len(self.collected) == 2 else remaining
                self._apart.update(failed)
            except SideError as error:
                if not error.side.borrowed:
                    raise
                failed, self.has_crashed = [error.test] if error.test else remaining, True
                self.failures.update({(error.side, test): str(error) for test in failed})
            if not (remaining := [test for test in remaining if test not in failed]):
                return

    def _start(self, side: Side) -> WorkerProcess:
        return WorkerProcess(side, self._invocation, self._limits.seconds, self._progress.tick)

    def _run_test(self, workers: list[WorkerProcess], remaining: list[str]) -> None:
        """Run the next test, and measure each benchmark at which all the workers meet."""
        test, leaving = remaining[0], workers
        least = f" of at least {MIN_PAIRS}" if self._limits.timed else ""
        self._progress.note(f"pair {self._number}{least}: {one_line(test)}", at_once=not self._offers)
        while leaving:
            for worker in leaving:
                reply = worker.ask(self._command(worker.side, remaining))
                self._hear(worker, test)
                for other in workers:
                    if other is not worker and isinstance(reply, Offer):
                        turns.check_room(reply.room, other.held_bytes, self._limits.held_bytes)
            offers = {worker: worker.state for worker in workers if isinstance(worker.state, Offer)}
            names = {offer.measured.id for offer in offers.values()}
            if len(names) > 1:
                raise turns.NotTogetherError
            for name in names if len(offers) == len(workers) else ():
                is_wanted = self._number == 1 or name in self._wanted
                if is_wanted and (len(workers) == 1 or self._is_comparable(name)):
                    self._taken |= turns.measure(offers, self._needs_explaining(name))
            for worker in workers:  # a call may have raised, and its test gone on
                self._hear(worker, test)
            leaving = [worker for worker in workers if isinstance(worker.state, Offer)]

    def _command(self, side: Side, remaining: list[str]) -> RunTest:
        test, wanted = remaining[0], self._wanted
        known = {
            name: offer
            for name, offer in self.first[side].items()
            if self._number > 1
            and is_of(test, name)
            and not (name in wanted and self._needs_confirming(wanted[name]))
        }
        locate = {name: verdict for name, one in wanted.items() if (verdict := _unlocated(one))}
        return RunTest(test, remaining[1] if remaining[1:] else None, known, self._long, locate)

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

    def _greet(self, worker: WorkerProcess, remaining: list[str]) -> None:
        """Wait for a worker's tests, and leave in `remaining` those that no side is known to lack."""
        self.collected[worker.side] = collected = worker.collected
        for test in remaining:
            errors = (text for node, text in collected.errors.items() if selects(node, test))
            self.failures[worker.side, test] = next(errors, None)
        remaining[:] = [
            test for test in remaining if all(test in one.tests for one in self.collected.values())
        ]

    def _is_comparable(self, benchmark: str) -> bool:
        base, change = (self._offers.get((side, benchmark)) for side in (self.base, self.change))
        if not (base and change) or base.device != change.device:
            return False
        return base.workload == change.workload or not self.is_edited(base, change)

    def _find_gap(self, evidence: Evidence) -> None:
        """Note why the last pair could not compare a benchmark."""
        test = evidence.test
        base, change = (self._offers.get((side, evidence.id)) for side in (self.base, self.change))
        if base and change and not self._is_comparable(evidence.id):
            evidence.gap = Finding("gate", "workload", details=workload_differences(base, change))
            if not self.is_edited(base, change):  # so it is the device that differs
                devices = (str(change.device), str(base.device))
                evidence.gap = Finding(
                    "comparison", "unknown", fails=True, why="other_device", details=devices
                )
            return
        base_has_failed = self.failures.get((self.base, test)) and (
            change or not self.ending(self.change, test)
        )
        having = [side for side, collected in self.collected.items() if test in collected.tests]
        is_new = change or not self.collected or having == [self.change]
        if is_new and not (base_has_failed or base or evidence.now):
            skipped = self.skips.get((self.base, test))
            details = (publishable(skipped, self.base.tree),) if skipped else ()
            evidence.gap = Finding("note", "base_skipped" if skipped else "absent", details=details)
        else:
            side = self.base if base_has_failed or (change and not base) else self.change
            evidence.output = self.ending(side, test)
            error = last_error(evidence.output or "the test does not reach it", side)
            evidence.gap = Finding("note", "cannot_run", details=(side.name, error))


def _with_tolerances(base: Measurement, own: Measurement) -> Measurement:
    """Return it with the tolerances of the base's own benchmark, which may leave outputs unchecked."""
    output = None
    if base.output and own.output and own.output.tolerance != UNCHECKED:
        output = base.output._replace(tolerance=own.output.tolerance)
    return replace(base, tolerance=own.tolerance, output=output)


def _unlocated(evidence: Evidence) -> str:
    """Return the verdict on outputs that differ in the first pair. The second repeats and locates that."""
    findings = judge_outputs(evidence.now, evidence.base) if len(evidence.now) == 1 else []
    return next((finding.status for finding in findings if finding.is_step), "")


def last_error(output: str, side: Side) -> str:
    """Return the line of pytest's output that names the last exception; failing that, its first line."""
    errors = re.findall(r"^E +([\w.]+(?:Error|Exception)\b.*)", output, re.MULTILINE)
    lines = errors[-1:] or re.findall(r"^E +(.+)", output, re.MULTILINE) or [output]
    return publishable(lines[0], side.tree)
