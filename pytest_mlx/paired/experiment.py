"""Pairs of fresh processes, one after another, until every benchmark is decided or the time is up."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_mlx.judge.pairs import MIN_PAIRS
from pytest_mlx.paired import turns
from pytest_mlx.paired.evidence import Absent, Evidence, Gap, OtherWorkload, Unfinished
from pytest_mlx.paired.messages import Collected, Finished, Offer, RunTest
from pytest_mlx.paired.process import SideError, WorkerProcess
from pytest_mlx.paired.progress import Progress
from pytest_mlx.paired.sides import Side


@dataclass(frozen=True)
class Limits:
    tolerance: float  # unless a test has its own
    seconds: float  # for pairs beyond the first MIN_PAIRS
    timed: bool = True
    by_call: bool = True  # False if the sides must never be alive at once
    profile: bool = False  # whether every benchmark is profiled, and not only one that looks slower
    coordinator_bytes: int = 0  # what this process holds of the device's memory
    is_judged: Callable[[str], bool] = lambda benchmark: True
    has_more_work: Callable[[Evidence], bool] = lambda evidence: False


class Experiment:
    """An error in a side that has borrowed its benchmarks costs only the tests concerned."""

    def __init__(
        self,
        base: Side,
        change: Side,
        start: Callable[[Side], WorkerProcess],
        limits: Limits,
        progress: Progress | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.base, self.change = base, change
        self.benchmarks: dict[str, Evidence] = {}
        self.collected: dict[Side, Collected] = {}
        self.tests: set[str] = set()
        self.seconds_left = limits.seconds
        self._start, self._limits, self._progress, self._clock = start, limits, progress or Progress(), clock
        self._is_first_pair = True
        self._too_large: set[str] = set()  # tests that cannot be in memory twice
        self._offers: dict[tuple[Side, str], tuple[str, Offer]] = {}  # by benchmark, in the current pair
        self._failures: dict[tuple[Side, str], str | None] = {}  # by test
        self._skips: dict[tuple[Side, str], str | None] = {}
        self._unwanted: set[str] = set()
        self._dropped: list[str] = []

    def run(self, tests: Sequence[str]) -> None:
        """Measure every benchmark of these tests. Raises SideError."""
        self.tests = set(tests)
        deadline, wanted = math.inf, list[Evidence]()
        for number in itertools.count(1):
            order = [self.change, self.base] if number % 2 else [self.base, self.change]
            runs = len(tests) * (1 if self._limits.by_call else 2)
            self._progress.pair(number, runs, self._limits.timed, deadline)
            before = {evidence.id: len(evidence.pairs) for evidence in wanted}
            self._pair(order, tests)
            if self._is_first_pair:
                wanted, self._dropped = list(self.benchmarks.values()), self._only_in_base()
                self._is_first_pair = False
            for evidence in wanted:
                is_compared = len(evidence.pairs) > before.get(evidence.id, 0)
                evidence.gap = (
                    None if is_compared or self._must_wait(evidence, number) else self._gap(evidence)
                )
            if number == MIN_PAIRS:
                deadline = self._clock() + self._limits.seconds
            self.seconds_left = max(0.0, min(self._limits.seconds, deadline - self._clock()))
            wanted = [evidence for evidence in wanted if self._needs_pair(evidence)]
            if not wanted:
                return
            self._unwanted |= {benchmark for _, benchmark in self._offers}
            self._unwanted -= {evidence.id for evidence in wanted}
            tests = list(dict.fromkeys(evidence.test for evidence in wanted))

    def evidence(self, benchmark: str, test: str) -> Evidence:
        """Return what is known of a benchmark, even of one that no worker has reached."""
        if benchmark in self.benchmarks:
            return self.benchmarks[benchmark]
        evidence = Evidence(benchmark, test, self.base, self._limits.tolerance)
        evidence.gap = self._gap(evidence)
        return evidence

    def lacking(self, tests: Sequence[str]) -> list[str]:
        """Return the tests with a benchmark or a rate that the base lacks, or has with another workload."""
        found = {test for test in tests if test not in self.collected[self.base].tests}
        for evidence in self.benchmarks.values():
            if evidence.base_lacks_a_part:
                found.add(evidence.test)
        return [test for test in tests if test in found]

    def dropped(self) -> list[str]:
        """Return the tests and benchmarks that only the base has."""
        kept = set(self.collected[self.change].tests)
        return [*(test for test in self.collected[self.base].tests if test not in kept), *self._dropped]

    def _only_in_base(self) -> list[str]:
        return [
            benchmark
            for (_, benchmark), (test, _) in self._offers.items()
            if benchmark not in self.benchmarks and not self._ending(self.change, test)
        ]

    def _needs_pair(self, evidence: Evidence) -> bool:
        limits = self._limits
        if evidence.gap or not limits.is_judged(evidence.id):
            return False
        if not evidence.pairs or evidence.needs_count or evidence.needs_memory:
            return True
        return limits.timed and evidence.needs_timing(self.seconds_left > 0, limits.has_more_work(evidence))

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
        self._apart(order, [test for test in tests if not self._limits.by_call or test in self._too_large])

    def _together(self, order: list[Side], remaining: list[str]) -> None:
        """Run tests with both workers alive, and take each off `remaining` once it is done."""
        held = self._limits.coordinator_bytes
        with contextlib.ExitStack() as stack:
            workers: list[WorkerProcess] = []
            for side in order:
                workers.append(stack.enter_context(self._start(side)))
                if len(self.collected) < 2 and side == order[0]:  # can a second one start at all?
                    self._greet(workers[0], remaining)
                    turns.check_room(workers[0].collected.room, 0, held)
            for worker in workers:
                self._greet(worker, remaining)
            while remaining:
                command = self._begin(remaining)
                heard = functools.partial(self._heard, command.test)
                for shares in turns.together(workers, command, self._pairs_so_far, heard, held):
                    self._add(shares[self.base], shares[self.change], by_call=True)
                del remaining[0]

    def _apart(self, order: list[Side], tests: list[str]) -> None:
        shares: dict[Side, dict[str, turns.Share]] = {side: {} for side in order}
        for side in order:
            remaining = list(tests)
            while remaining:
                try:
                    self._alone(side, remaining, shares[side])
                except SideError as error:
                    remaining = self._without_failed(error, remaining)
        for benchmark, change in shares[self.change].items():
            if (base := shares[self.base].get(benchmark)) and turns.comparable(base.offer, change.offer):
                self._add(base, change, by_call=False)

    def _alone(self, side: Side, remaining: list[str], shares: dict[str, turns.Share]) -> None:
        with self._start(side) as worker:
            self._greet(worker, remaining)
            while remaining:
                command = self._begin(remaining)
                for share in turns.alone(worker, command, functools.partial(self._heard, command.test)):
                    shares[share.offer.id] = share
                del remaining[0]

    def _without_failed(self, error: SideError, remaining: list[str]) -> list[str]:
        if not error.side.borrowed:
            raise error
        failed = [error.test] if error.test else remaining
        self._failures.update({(error.side, test): str(error) for test in failed})
        return [test for test in remaining if test not in failed]

    def _greet(self, worker: WorkerProcess, remaining: list[str]) -> None:
        """Wait for a worker's tests, and leave in `remaining` those that no side is known to lack."""
        self.collected[worker.side] = collected = worker.collected
        for test in remaining:
            self._failures[worker.side, test] = collected.error_of(test)
        known = [set(side.tests) for side in self.collected.values()]
        remaining[:] = [test for test in remaining if all(test in side for side in known)]

    def _begin(self, remaining: list[str]) -> RunTest:
        self._progress.test(test := remaining[0])
        compared = [found for found in self.benchmarks.values() if found.test == test and found.pairs]
        return RunTest(
            test,
            remaining[1] if remaining[1:] else None,
            unwanted=tuple(benchmark for benchmark in self._unwanted if benchmark.startswith(test)),
            work_known=tuple(evidence.id for evidence in compared if not evidence.needs_count),
            memory_known=tuple(evidence.id for evidence in compared if not evidence.needs_memory),
            to_explain=tuple(
                evidence.id for evidence in compared if evidence.needs_explaining(self._limits.profile)
            ),
        )

    def _heard(self, test: str, side: Side, reply: Offer | Finished) -> None:
        if isinstance(reply, Finished):
            self._failures[side, test], self._skips[side, test] = reply.failure, reply.skipped
            return
        self._offers[side, reply.id] = test, reply
        if side == self.change and self._is_first_pair and reply.id not in self.benchmarks:
            self.benchmarks[reply.id] = Evidence(reply.id, test, self.base, self._limits.tolerance)

    def _pairs_so_far(self, offer: Offer) -> int:
        return len(self.benchmarks[offer.id].pairs) if offer.id in self.benchmarks else 0

    def _add(self, base: turns.Share, change: turns.Share, by_call: bool) -> None:
        if change.offer.id in self.benchmarks:
            self.benchmarks[change.offer.id].pairs.append(turns.Pair(base, change, by_call))

    def _must_wait(self, evidence: Evidence, pairs_run: int) -> bool:
        """Return whether a benchmark had to give way to another, because the sides order them differently."""
        base, change = self._last_offers(evidence)
        failed = any(self._failures.get((side, evidence.test)) for side in (self.base, self.change))
        if failed or not (base and change and turns.comparable(base, change)):
            return False
        rivals = sum(other.test == evidence.test for other in self.benchmarks.values())
        return pairs_run < rivals * (len(evidence.pairs) + 1)

    def _last_offers(self, evidence: Evidence) -> list[Offer | None]:
        """Return the base's and the change's."""
        return [self._offers.get((side, evidence.id), ("", None))[1] for side in (self.base, self.change)]

    def _gap(self, evidence: Evidence) -> Gap:
        """Return why the last pair could not compare a benchmark."""
        test, sides = evidence.test, (self.base, self.change)
        base, change = self._last_offers(evidence)
        if base and change and not turns.comparable(base, change):
            return OtherWorkload(base, change)
        base_failure = self._failures.get((self.base, test))
        if base_failure and (change or not self._ending(self.change, test)):
            return Unfinished(self.base, base_failure)
        has_test = {side: side in self.collected and test in self.collected[side].tests for side in sides}
        if not (base or evidence.pairs) and (change or (has_test[self.change] and not has_test[self.base])):
            return Absent(self._skips.get((self.base, test)))
        side = self.base if change and not base else self.change
        return Unfinished(side, self._ending(side, test))

    def _ending(self, side: Side, test: str) -> str | None:
        return self._failures.get((side, test)) or self._skips.get((side, test))
