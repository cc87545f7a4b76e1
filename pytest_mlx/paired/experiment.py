"""Pairs of fresh processes, one after another, until every benchmark is decided or the time is up."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_mlx.analysis.pairs import MIN_PAIRS
from pytest_mlx.paired import turns
from pytest_mlx.paired.evidence import Absent, Evidence, Gap, OtherWorkload, Unreached
from pytest_mlx.paired.messages import Collected, Finished, Offer, RunTest
from pytest_mlx.paired.process import WorkerProcess
from pytest_mlx.paired.sides import Side


@dataclass(frozen=True)
class Limits:
    tolerance: float  # unless a test has its own
    seconds: float  # for pairs beyond the first MIN_PAIRS
    is_judged: Callable[[str], bool] = lambda benchmark: True
    has_more_work: Callable[[Evidence], bool] = lambda evidence: False


class Experiment:
    def __init__(
        self, base: Side, change: Side, start: Callable[[Side], WorkerProcess], limits: Limits
    ) -> None:
        self.base, self.change = base, change
        self.benchmarks: dict[str, Evidence] = {}
        self.collected: dict[Side, Collected] = {}
        self._start, self._limits = start, limits
        self._too_large: set[str] = set()  # tests that cannot be in memory twice
        self._offers: dict[tuple[Side, str], Offer] = {}  # by benchmark, in the current pair
        self._endings: dict[tuple[Side, str], Finished] = {}  # by test

    def run(self, tests: Sequence[str], progress: Callable[[int, int | None], None]) -> None:
        """Measure every benchmark of these tests. Raises SideError.

        `progress` hears the number of each pair as it starts, and how many benchmarks are still undecided.
        """
        progress(1, None)
        self._pair([self.change, self.base], tests, None)
        deadline = math.inf
        for number in itertools.count(2):
            if number == MIN_PAIRS + 1:
                deadline = time.monotonic() + self._limits.seconds
            in_time = time.monotonic() < deadline
            undecided = {
                one.id: one.test for one in self.benchmarks.values() if self._needs_pair(one, in_time)
            }
            if not undecided:
                return
            progress(number, len(undecided))
            order = [self.change, self.base] if number % 2 else [self.base, self.change]
            self._pair(order, list(dict.fromkeys(undecided.values())), tuple(undecided))

    def evidence(self, benchmark: str, test: str) -> Evidence:
        """Return what is known of a benchmark, even of one that no worker has reached."""
        if benchmark in self.benchmarks:
            return self.benchmarks[benchmark]
        if test in self.collected[self.change].tests and test not in self.collected[self.base].tests:
            return Evidence(benchmark, test, gap=Absent())
        return Evidence(benchmark, test, gap=self._unreached(self.change, test))

    def _needs_pair(self, one: Evidence, in_time: bool) -> bool:
        limits = self._limits
        if one.gap or not limits.is_judged(one.id):
            return False
        if len(one.pairs) < MIN_PAIRS:
            return True
        verdict = one.verdict(limits.tolerance)
        # More work fails a test unless the timing rules out a slowdown, which "same" alone does not.
        unproven = verdict == "same" and one.interval.high > one.tolerance(limits.tolerance)
        return in_time and (verdict == "inconclusive" or (unproven and limits.has_more_work(one)))

    def _pair(self, order: list[Side], tests: Sequence[str], wanted: tuple[str, ...] | None) -> None:
        self._offers.clear()
        remaining = [test for test in tests if test not in self._too_large]
        while remaining:
            try:
                self._together(order, remaining, wanted)
            except turns.TooLargeError:
                # Before both have collected, it is what the test modules load that does not fit.
                self._too_large.update(remaining[:1] if len(self.collected) == 2 else remaining)
                remaining = [test for test in remaining if test not in self._too_large]
        if large := [test for test in tests if test in self._too_large]:
            self._apart(order, large, wanted)
        for benchmark in wanted or self.benchmarks:
            self.benchmarks[benchmark].gap = self._gap(self.benchmarks[benchmark])

    def _together(self, order: list[Side], remaining: list[str], wanted: tuple[str, ...] | None) -> None:
        """Run tests with both workers alive, and take each off `remaining` once it is done."""
        with contextlib.ExitStack() as stack:
            workers: list[WorkerProcess] = []
            for side in order:
                workers.append(stack.enter_context(self._start(side)))
                if len(self.collected) < 2 and side == order[0]:  # can a second one start at all?
                    self._greet(workers[0])
                    turns.check_room(workers[0].collected.memory, 0)
            for worker in workers:
                self._greet(worker)
            remaining[:] = self._on_both_sides(remaining)
            while remaining:
                command = RunTest(remaining[0], remaining[1] if remaining[1:] else None, wanted)
                heard = functools.partial(self._heard, command.test)
                for shares in turns.together(workers, command, self._pairs_so_far, heard):
                    self._add(shares[self.base], shares[self.change], by_call=True)
                del remaining[0]

    def _apart(self, order: list[Side], tests: list[str], wanted: tuple[str, ...] | None) -> None:
        shares: dict[Side, dict[str, turns.Share]] = {side: {} for side in order}
        for side in order:
            with self._start(side) as worker:
                self._greet(worker)
                own = self._on_both_sides(tests)
                for test, following in itertools.zip_longest(own, own[1:]):
                    heard = functools.partial(self._heard, test)
                    for share in turns.alone(worker, RunTest(test, following, wanted), heard):
                        shares[side][share.offer.id] = share
        for benchmark, change in shares[self.change].items():
            if (base := shares[self.base].get(benchmark)) and turns.comparable(base.offer, change.offer):
                self._add(base, change, by_call=False)

    def _greet(self, worker: WorkerProcess) -> None:
        self.collected[worker.side] = worker.collected

    def _on_both_sides(self, tests: list[str]) -> list[str]:
        known = [set(one.tests) for one in self.collected.values()]
        return [test for test in tests if all(test in side for side in known)]

    def _heard(self, test: str, side: Side, reply: Offer | Finished) -> None:
        if isinstance(reply, Finished):
            self._endings[side, test] = reply
            return
        self._offers[side, reply.id] = reply
        if side == self.change:
            self.benchmarks.setdefault(reply.id, Evidence(reply.id, test))

    def _pairs_so_far(self, offer: Offer) -> int:
        return len(self.benchmarks[offer.id].pairs) if offer.id in self.benchmarks else 0

    def _add(self, base: turns.Share, change: turns.Share, by_call: bool) -> None:
        self.benchmarks[change.offer.id].pairs.append(turns.Pair(base, change, by_call))

    def _gap(self, benchmark: Evidence) -> Gap | None:
        """Return why the pair that has just ended could not compare a benchmark, if it could not."""
        base, change = (self._offers.get((side, benchmark.id)) for side in (self.base, self.change))
        if base and change:
            return None if turns.comparable(base, change) else OtherWorkload(base, change)
        ending = self._endings.get((self.base, benchmark.test))
        if change and not benchmark.pairs and not (ending and ending.failure):
            return Absent(ending.skipped if ending else None)
        return self._unreached(self.base if change else self.change, benchmark.test)

    def _unreached(self, side: Side, test: str) -> Unreached:
        ending = self._endings.get((side, test))
        return Unreached(side, (ending.failure or ending.skipped) if ending else None)
