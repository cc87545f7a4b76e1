"""The loop of pairs and turns, with scripted workers and a clock that only their calls move."""

import contextlib
import itertools
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_mlx import progress
from pytest_mlx.counting.work import Work
from pytest_mlx.judge.pairs import MIN_PAIRS
from pytest_mlx.measure.memory_use import MemoryUse
from pytest_mlx.measure.timing import Plan
from pytest_mlx.paired import driver, turns
from pytest_mlx.paired.driver import MOST_PROCESSES, Driver, Limits
from pytest_mlx.paired.messages import (
    CHECK_STATE,
    EXPLAIN,
    Collected,
    Finished,
    Offer,
    Room,
    Side,
    TakeTurn,
    Turn,
)
from pytest_mlx.paired.sides import Invocation
from pytest_mlx.report.wording import worded
from pytest_mlx.results.measurement import Measurement
from tests.judge.series import MAC

ROOM = Room(0, 2**30, free_counts_others=True)
BASE, CHANGE = Side("the base", Path("base")), Side("the change", Path("change"))
MIB = 2**20


@dataclass
class Script:
    """A side's behaviour. The lists have a value for each of its processes, and repeat."""

    seconds: list = field(default_factory=lambda: [0.01])
    flops: list = field(default_factory=lambda: [10**9])
    peak: list = field(default_factory=lambda: [MIB])
    period: int = 0  # one call in so many takes 20 times as long
    first_call_seconds: float = 0.01
    failed_checks: int = 0
    raises: bool = False  # in a turn, and the test swallows it


class Worker:
    collected = Collected(ROOM, MAC, {}, {}, ("test",), ("test",), {})
    held_bytes = 0

    def __init__(self, side, script, number, clock):
        self.side, self.script, self.clock, self.state = side, script, clock, None
        lists = script.seconds, script.flops, script.peak
        self.seconds, self.flops, self.peak = (values[number % len(values)] for values in lists)
        self.calls, self.checks = itertools.count(number), itertools.count()

    def call(self):
        stalls = self.script.period and next(self.calls) % self.script.period == 0
        self.clock.now += (seconds := self.seconds * (20 if stalls else 1))
        return seconds

    def ask(self, command):
        if isinstance(command, TakeTurn) and not self.script.raises:
            refill = self.call() if command.refill else None
            return Turn(self.call(), refill, {})
        if command == CHECK_STATE:
            return next(self.checks) < self.script.failed_checks
        if command == EXPLAIN:
            return replace(self.state.measured, functions=())
        self.state = Finished(ROOM) if self.state else self.offer(command)
        return self.state

    def offer(self, command):
        measured = Measurement("test", 0.05, "cpu", first_call_seconds=self.script.first_call_seconds)
        memory = MemoryUse(self.peak)
        if not command.known:
            measured = replace(measured, work=Work(1, self.flops, repeatable=True), memory=memory)
        plan = Plan(1, self.seconds, 1000, 0.0, memory) if self.timed else None
        return Offer(ROOM, measured, plan, max_seconds=1.0)


@pytest.fixture
def compare(monkeypatch):
    """Return the benchmark's result, if it has one. The function's attributes tell the rest."""

    def run(base, change, seconds=120, **limits):
        clock, said = SimpleNamespace(now=0.0), []
        for module in (turns, driver, progress):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
        monkeypatch.setattr(Worker, "timed", limits.get("timed", True), raising=False)
        scripts, numbers = {BASE: base, CHANGE: change}, {BASE: itertools.count(), CHANGE: itertools.count()}

        def start(side, *_):
            return contextlib.nullcontext(Worker(side, scripts[side], next(numbers[side]), clock))

        monkeypatch.setattr(driver, "WorkerProcess", start)
        invocation = Invocation(Path(), Path(), Path(), (), (), {}, Path(), {None: MAC})
        pairs = Driver(BASE, CHANGE, invocation, Limits(seconds, **limits), progress.Progress(said.append))
        pairs.run(["test"])
        evidence = pairs.evidence("test", "test")
        run.seconds, run.said, run.evidence, run.pairs = clock.now, said, evidence, len(evidence.now)
        return None if evidence.gap else worded(pairs.results(evidence)[0])

    return run


def noisy(seconds, spread):
    rng = random.Random(0)
    return Script([seconds * (1 + sign * spread * rng.uniform(0.9, 1)) for sign in (1, -1) * 10])


@pytest.mark.parametrize("by_call", [True, False])
@pytest.mark.parametrize(("seconds", "verdict"), [(0.01, "same"), (0.012, "slower"), (0.008, "faster")])
def test_a_clear_case_takes_the_fewest_pairs(compare, seconds, verdict, by_call):
    found = compare(Script(), Script([seconds]), by_call=by_call)
    assert (found.verdict, compare.pairs, found.change.statistic) == (verdict, MIN_PAIRS, "median")
    assert sum(one.functions is not None for one in compare.evidence.base) == (verdict == "slower")


def test_further_pairs_run_until_there_is_a_verdict_or_the_time_is_up(compare):
    compare(Script(), noisy(0.01, 0.1), seconds=0)
    assert compare.pairs == MIN_PAIRS
    pair_seconds = compare.seconds / MIN_PAIRS

    cut_short = compare(Script(), noisy(0.01, 0.1), seconds=2.5 * pair_seconds)
    assert (cut_short.verdict, compare.pairs) == ("inconclusive", MIN_PAIRS + 3)
    assert compare.said[1].startswith("  pair 2 of at least 4: test, after ")
    assert compare.said[-1].startswith("  pair 7 of at least 4: ")

    assert compare(Script(), noisy(0.01, 0.1)).verdict == "same"
    assert compare.pairs > MIN_PAIRS + 3
    assert compare.seconds < 120


def test_more_work_is_timed_until_a_slowdown_is_ruled_out(compare):
    usual = compare(Script(), noisy(0.01, 0.02))
    assert (usual.verdict, compare.pairs) == ("same", MIN_PAIRS)
    assert usual.change.high > usual.change.tolerance
    extended = compare(Script(), replace(noisy(0.01, 0.02), flops=[10**10]))
    assert extended.change.high <= extended.change.tolerance
    assert (extended.work_verdict, extended.failure) == ("more", None)


@pytest.mark.parametrize("seconds", [0.002, 0.019, 0.03])
@pytest.mark.parametrize("period", [2, 3, 8, 13, 16])
def test_a_periodic_cost_is_slower_and_one_that_both_have_is_not(compare, seconds, period):
    assert compare(Script([seconds]), Script([seconds], period=period)).verdict == "slower"
    assert compare(Script([seconds], period=period), Script([seconds], period=period)).verdict == "same"


def test_the_reader_is_told_of_the_mean_and_of_a_slower_first_call(compare):
    assert "judged by the mean of all calls" in compare(Script(), Script(period=8)).failure
    reason = compare(Script(), Script(first_call_seconds=3)).reason
    assert reason.startswith("the first call, which is not judged, takes 3")
    assert compare(Script(), Script([0.5], first_call_seconds=0.5)).reason is None


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    ("sizes", "work", "memory", "processes"),
    [
        ([2], "same", "same", 1),
        ([1], "less", "smaller", 1),
        ([4], "more", "larger", 2),
        ([4, 6, 8, 2], "unknown", "unknown", 4),
        ([4, 6], "more", "larger", MOST_PROCESSES),
    ],
)
def test_only_a_failure_is_confirmed_and_it_must_show_in_every_process(
    compare, sizes, work, memory, processes, timed
):
    base, change = (
        Script(flops=[n * 10**9 for n in one], peak=[n * MIB for n in one]) for one in ([2], sizes)
    )
    found = compare(base, change, seconds=0, timed=timed, by_call=timed)
    assert (found.work_verdict, found.memory_verdict) == (work, memory)
    assert sum(one.memory is not None for one in compare.evidence.now) == processes
    assert compare.pairs == max(processes, MIN_PAIRS * timed)


@pytest.mark.parametrize(("failed_checks", "remains"), [(1, False), (2, True)])
def test_turns_that_left_work_undone_are_taken_again_once(compare, failed_checks, remains):
    compare(Script(), Script())
    usual_seconds = compare.seconds
    found = compare(Script(), Script(failed_checks=failed_checks))
    assert compare.seconds == pytest.approx(2 * usual_seconds)
    assert ("unevaluated" in (found.reason or "")) == remains


@pytest.mark.parametrize("by_call", [True, False])
def test_an_error_that_the_test_swallows_ends_the_loop(compare, by_call):
    assert compare(Script(), Script(raises=True), by_call=by_call) is None
    assert compare.evidence.gap.status == "cannot_run"


def test_room_on_metal_is_shared_by_three_processes():
    room = Room(held_bytes=6, free_bytes=10, free_counts_others=False)
    turns.check_room(room, other_worker_bytes=0, driver_bytes=4)
    with pytest.raises(turns.NotTogetherError):
        turns.check_room(room, other_worker_bytes=0, driver_bytes=5)
