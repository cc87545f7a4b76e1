"""One test in the two workers of a pair: matching up its benchmarks, and timing each in turns."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from pytest_mlx.paired.messages import (
    SLOW_CALL_SECONDS,
    Checked,
    CheckState,
    Explain,
    Explained,
    Finished,
    Offer,
    Proceed,
    Room,
    RunTest,
    TakeTurn,
    Timed,
    TurnPlan,
)
from pytest_mlx.paired.process import WorkerProcess
from pytest_mlx.paired.sides import Side

Listener = Callable[[Side, Offer | Finished], None]
_SHARE_OF_MAX_TIME = 0.3  # for one pair's turns, so that the least four pairs take about --benchmark-max-time
_LONG_TURN_SECONDS = 0.02  # one this long refills the caches in a negligible part of its time
# So many calls in a row meet any cost with a period up to this. They may take this share of the time.
_LONGEST_PERIOD, _SHARE_FOR_PERIOD = 16, 0.6


class TooLargeError(Exception):
    """The device's memory does not hold this test twice."""


@dataclass(frozen=True)
class Share:
    """One side's share of a pair."""

    offer: Offer
    turns: tuple[Timed, ...] = ()
    calls: int = 1  # in a turn
    unevaluated: bool = False  # whether either side's turns left work undone
    explained: Explained | None = None

    @property
    def samples(self) -> list[float]:
        return [turn.seconds for turn in self.turns]

    @property
    def mean_seconds(self) -> float:
        """Of all calls, for a periodic cost can fall on those that refill the caches."""
        refills = [turn.refill_seconds for turn in self.turns if turn.refill_seconds]
        return (sum(self.samples) * self.calls + sum(refills)) / (len(self.turns) * self.calls + len(refills))

    @property
    def rates(self) -> list[str]:
        return list(self.turns[0].rate_seconds) if self.turns else []

    def of_rate(self, name: str) -> "Share":
        return replace(self, turns=tuple(Timed(turn.rate_seconds[name]) for turn in self.turns))


@dataclass(frozen=True)
class Pair:
    base: Share
    change: Share
    by_call: bool  # False if whole processes took turns

    @property
    def log_ratio(self) -> float:
        """Of the change's time to the base's: the median over rounds, each one turn of either side."""
        rounds = zip(self.base.samples, self.change.samples, strict=False)
        return statistics.median(math.log(change / base) for base, change in rounds)

    @property
    def total_log_ratio(self) -> float:
        return math.log(self.change.mean_seconds / self.base.mean_seconds)


def check_room(room: Room, other_worker_bytes: int, coordinator_bytes: int) -> None:
    """Raise TooLargeError unless the other worker can come to hold as much as the one that reports this."""
    if room.free_counts_others:
        needed = room.held_bytes - other_worker_bytes
    else:
        needed = room.held_bytes + coordinator_bytes
    if needed > room.free_bytes:
        raise TooLargeError


def together(
    workers: Sequence[WorkerProcess],
    command: RunTest,
    pairs_so_far: Callable[[Offer], int],
    heard: Listener,
    coordinator_bytes: int,
) -> Iterator[dict[Side, Share]]:
    """Run a test in both workers, and yield both shares of each benchmark at which they meet."""
    leaving: Sequence[WorkerProcess] = workers
    step: RunTest | Proceed = command
    while True:
        for worker in leaving:
            if isinstance(reply := worker.ask(step), Offer):
                other = workers[1 - workers.index(worker)]
                check_room(reply.room, other.held_bytes, coordinator_bytes)
        for worker in workers:
            heard(worker.side, cast(Offer | Finished, worker.state))
        waiting = {worker: worker.state for worker in workers if isinstance(worker.state, Offer)}
        if not (offers := list(waiting.values())):
            return
        if len(offers) == 2 and offers[0].id == offers[1].id:
            if comparable(*offers) and (shares := _take_turns(waiting, offers[0].id in command.to_explain)):
                yield shares
            leaving = [worker for worker in workers if worker.state is waiting[worker]]
        else:
            # The sides' benchmarks differ in number or order. The one that has waited longest keeps waiting.
            leaving = [max(waiting, key=lambda worker: pairs_so_far(waiting[worker]))]
        step = Proceed()


def alone(worker: WorkerProcess, command: RunTest, heard: Listener) -> Iterator[Share]:
    """Run a test in one worker while the other does not exist, and yield its share of each benchmark."""
    worker.ask(command)
    while isinstance(offer := worker.state, Offer):
        heard(worker.side, offer)
        if shares := _take_turns({worker: offer}, offer.id in command.to_explain):
            yield shares[worker.side]
        if worker.state is offer:  # or a call has raised, and the test has gone on
            worker.ask(Proceed())
    heard(worker.side, cast(Finished, worker.state))


def comparable(one: Offer, other: Offer) -> bool:
    return (one.workload, one.device) == (other.workload, other.device)


def _take_turns(offers: dict[WorkerProcess, Offer], explain: bool) -> dict[Side, Share] | None:
    """Return each side's share, or None if a call raises. If the calls leave work undone, start again."""
    if not (plans := [offer.plan for offer in offers.values() if offer.plan]):
        return {worker.side: Share(offer) for worker, offer in offers.items()}
    calls = min(plan.calls for plan in plans)
    is_short = calls * min(plan.call_seconds for plan in plans) < _LONG_TURN_SECONDS
    command = TakeTurn(calls, refill=is_short and all(plan.batchable for plan in plans))
    for _ in range(2):
        if not (turns := _alternate(list(offers), command, plans)):
            return None
        checks = [worker.ask(CheckState()) for worker in offers]
        if not all(isinstance(check, Checked) for check in checks):
            return None
        if not (unevaluated := Checked(unevaluated=True) in checks):
            break
    shares = {}
    for worker, own in turns.items():
        if not isinstance(explained := worker.ask(Explain()) if explain else None, Explained | None):
            return None
        shares[worker.side] = Share(offers[worker], tuple(own), calls, unevaluated, explained)
    return shares


def _alternate(
    workers: list[WorkerProcess], command: TakeTurn, plans: Sequence[TurnPlan]
) -> dict[WorkerProcess, list[Timed]]:
    """Go A B B A until the time is up, so that neither drift nor going first favours a side.

    Return no turns if a call raises.
    """
    max_seconds, most_rounds = max(plan.max_seconds for plan in plans), min(plan.max_turns for plan in plans)
    deadline = time.monotonic() + _SHARE_OF_MAX_TIME * max_seconds
    turns: dict[WorkerProcess, list[Timed]] = {worker: [] for worker in workers}
    for rounds in itertools.count(1):
        for worker in workers if rounds % 2 else reversed(workers):
            if not isinstance(reply := worker.ask(command), Timed):
                return {}
            turns[worker].append(reply)
        call_seconds = max(min(turn.seconds for turn in own) for own in turns.values())
        # Slow calls are better spent on further pairs, which balance the order among themselves.
        if rounds % 2 and min(plan.call_seconds for plan in plans) < SLOW_CALL_SECONDS:
            continue
        may_have_missed_a_period = (
            rounds * (command.calls + command.refill) < _LONGEST_PERIOD
            and _LONGEST_PERIOD * call_seconds <= _SHARE_FOR_PERIOD * max_seconds
        )
        if rounds >= most_rounds or (time.monotonic() >= deadline and not may_have_missed_a_period):
            break
    return turns
