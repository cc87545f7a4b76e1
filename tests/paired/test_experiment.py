"""The loop of pairs and turns, with scripted workers and a clock that only their calls move."""

import contextlib
import itertools
import random
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_mlx.judge.pairs import MIN_PAIRS, MOST_PROCESSES
from pytest_mlx.counting.work import Work
from pytest_mlx.paired import explanations, turns
from pytest_mlx.paired.evidence import Unfinished
from pytest_mlx.paired.experiment import Experiment, Limits
from pytest_mlx.paired.messages import (
    CallMemory,
    Checked,
    CheckState,
    Collected,
    Explain,
    Explained,
    Finished,
    Offer,
    Room,
    RunTest,
    TakeTurn,
    Timed,
    TurnPlan,
)
from pytest_mlx.paired.progress import Progress
from pytest_mlx.paired.sides import Side

ROOM = Room(0, 2**30, free_counts_others=True)
BASE, CHANGE = Side("the base", Path("base")), Side("the change", Path("change"))
MIB = 2**20


@dataclass
class Script:
    """A side's behaviour. The lists have a value for each of its processes, and repeat."""

    seconds: list = field(default_factory=lambda: [0.01])
    flops: list = field(default_factory=lambda: [1000])
    peak: list = field(default_factory=lambda: [MIB])
    period: int = 0  # one call in so many takes 20 times as long
    first_call_seconds: float = 0.01
    failed_checks: int = 0
    raises: bool = False  # in a turn, and the test swallows it


class Worker:
    collected = Collected(("test",), ROOM)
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
            return Timed(self.call(), refill)
        if isinstance(command, CheckState):
            return Checked(next(self.checks) < self.script.failed_checks)
        if isinstance(command, Explain):
            return Explained(())
        self.state = self.offer(command) if isinstance(command, RunTest) else Finished(ROOM)
        return self.state

    def offer(self, command):
        work = None if command.work_known else Work(1, self.flops, repeatable=True)
        memory = None if command.memory_known else CallMemory(self.peak)
        plan = TurnPlan(1, self.seconds, True, 1000, 1.0, 0.0)
        return Offer("test", "cpu", {}, None, self.script.first_call_seconds, work, memory, plan, ROOM)


@pytest.fixture
def compare(monkeypatch):
    def run(base, change, seconds=120, **limits):
        clock, said = SimpleNamespace(now=0.0), []
        monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now))
        scripts, numbers = {BASE: base, CHANGE: change}, {BASE: itertools.count(), CHANGE: itertools.count()}

        def start(side):
            return contextlib.nullcontext(Worker(side, scripts[side], next(numbers[side]), clock))

        progress = Progress(said.append, lambda: clock.now)
        experiment = Experiment(
            BASE, CHANGE, start, Limits(0.05, seconds, **limits), progress, lambda: clock.now
        )
        experiment.run(["test"])
        run.seconds, run.said = clock.now, said
        return experiment.evidence("test", "test")

    return run


def noisy(seconds, spread):
    rng = random.Random(0)
    return Script([seconds * (1 + sign * spread * rng.uniform(0.9, 1)) for sign in (1, -1) * 10])


@pytest.mark.parametrize("by_call", [True, False])
@pytest.mark.parametrize(("seconds", "verdict"), [(0.01, "same"), (0.012, "slower"), (0.008, "faster")])
def test_a_clear_case_takes_the_fewest_pairs(compare, seconds, verdict, by_call):
    evidence = compare(Script(), Script([seconds]), by_call=by_call)
    assert (evidence.verdict, len(evidence.pairs), evidence.by_total) == (verdict, MIN_PAIRS, False)
    assert sum(bool(pair.base.explained) for pair in evidence.pairs) == (verdict == "slower")


def test_further_pairs_run_until_there_is_a_verdict_or_the_time_is_up(compare):
    assert len(compare(Script(), noisy(0.01, 0.1), seconds=0).pairs) == MIN_PAIRS
    pair_seconds = compare.seconds / MIN_PAIRS

    cut_short = compare(Script(), noisy(0.01, 0.1), seconds=2.5 * pair_seconds)
    assert (cut_short.verdict, len(cut_short.pairs)) == ("inconclusive", MIN_PAIRS + 3)
    assert compare.said[1].startswith("  pair 2 of at least 4: test (about ")
    assert compare.said[-1].startswith("  pair 7: test (inconclusive; up to ")

    decided = compare(Script(), noisy(0.01, 0.1))
    assert decided.verdict == "same"
    assert len(decided.pairs) > len(cut_short.pairs)
    assert compare.seconds < 120


def test_more_work_is_timed_until_a_slowdown_is_ruled_out(compare):
    usual = compare(Script(), noisy(0.01, 0.02))
    assert (usual.verdict, len(usual.pairs)) == ("same", MIN_PAIRS)
    assert usual.interval.high > usual.tolerance
    extended = compare(Script(), noisy(0.01, 0.02), has_more_work=lambda evidence: True)
    assert extended.interval.high <= extended.tolerance


@pytest.mark.parametrize("seconds", [0.002, 0.019, 0.03])
@pytest.mark.parametrize("period", [2, 3, 8, 13, 16])
def test_a_periodic_cost_is_slower_and_one_that_both_have_is_not(compare, seconds, period):
    assert compare(Script([seconds]), Script([seconds], period=period)).verdict == "slower"
    assert compare(Script([seconds], period=period), Script([seconds], period=period)).verdict == "same"


def test_the_reader_is_told_of_the_mean_and_of_a_slower_first_call(compare):
    assert "judged by the mean of all calls" in explanations.reason(compare(Script(), Script(period=8)))
    reason = explanations.reason(compare(Script(), Script(first_call_seconds=3)))
    assert reason.startswith("the first call, which is not judged, takes 3")
    assert explanations.reason(compare(Script(), Script([0.5], first_call_seconds=0.5))) is None


def test_a_count_that_differs_between_a_sides_processes_is_not_trusted(compare):
    change, base = compare(Script(), Script(flops=[2000, 2000, 3000])).work()
    assert (change.repeatable, base.repeatable) == (False, True)
    assert [work.repeatable for work in compare(Script(), Script(flops=[2000])).work()] == [True, True]


@pytest.mark.parametrize(
    ("peaks", "verdict", "processes"),
    [([1], "same", 1), ([2], "larger", 3), ([2, 3, 4, 1], "same", 4), ([2, 3], "larger", MOST_PROCESSES)],
)
def test_memory_is_larger_only_if_it_is_in_every_process(compare, peaks, verdict, processes):
    evidence = compare(Script(), Script(peak=[peak * MIB for peak in peaks]), seconds=0)
    assert evidence.memory().verdict == verdict
    assert sum(pair.change.offer.memory is not None for pair in evidence.pairs) == processes


@pytest.mark.parametrize(("failed_checks", "remains"), [(1, False), (2, True)])
def test_turns_that_left_work_undone_are_taken_again_once(compare, failed_checks, remains):
    compare(Script(), Script())
    usual_seconds = compare.seconds
    evidence = compare(Script(), Script(failed_checks=failed_checks))
    assert compare.seconds == pytest.approx(2 * usual_seconds)
    assert {pair.change.unevaluated for pair in evidence.pairs} == {remains}


@pytest.mark.parametrize("by_call", [True, False])
def test_an_error_that_the_test_swallows_ends_the_loop(compare, by_call):
    assert isinstance(compare(Script(), Script(raises=True), by_call=by_call).gap, Unfinished)


def test_room_on_metal_is_shared_by_three_processes():
    room = Room(held_bytes=6, free_bytes=10, free_counts_others=False)
    turns.check_room(room, other_worker_bytes=0, coordinator_bytes=4)
    with pytest.raises(turns.TooLargeError):
        turns.check_room(room, other_worker_bytes=0, coordinator_bytes=5)
