"""One test in the two workers of a pair: matching up its benchmarks, and timing each in turns."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from pytest_mlx.paired.messages import Finished, Memory, Offer, Proceed, RunTest, TakeTurn, Timed
from pytest_mlx.paired.process import WorkerProcess
from pytest_mlx.paired.sides import Side

Listener = Callable[[Side, Offer | Finished], None]
_MIN_ROUNDS = 2


class TooLargeError(Exception):
    """The device's memory does not hold this test twice."""


@dataclass(frozen=True)
class Share:
    """One side's share of a pair."""

    offer: Offer
    samples: tuple[float, ...]  # seconds per call, one a turn
    calls: int  # in a turn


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


def check_room(memory: Memory, held_by_other_bytes: int) -> None:
    """Raise TooLargeError unless the other worker can come to hold as much as the one that reports this."""
    if memory.held_bytes - held_by_other_bytes * memory.free_counts_others > memory.free_bytes:
        raise TooLargeError


def together(
    workers: Sequence[WorkerProcess],
    command: RunTest,
    pairs_so_far: Callable[[Offer], int],
    heard: Listener,
) -> Iterator[dict[Side, Share]]:
    """Run a test in both workers, and yield both shares of each benchmark at which they meet."""

    def advance(index: int, command: RunTest | Proceed) -> Offer | Finished:
        worker, other = workers[index], workers[1 - index]
        reply = cast(Offer | Finished, worker.ask(command))
        heard(worker.side, reply)
        if isinstance(reply, Offer):
            check_room(reply.memory, other.held_bytes)
        return reply

    states = [advance(index, command) for index in (0, 1)]
    while waiting := {index: state for index, state in enumerate(states) if isinstance(state, Offer)}:
        offers = list(waiting.values())
        if len(offers) == 2 and offers[0].id == offers[1].id:
            if comparable(*offers):
                yield dict(zip((one.side for one in workers), _take_turns(workers, offers), strict=True))
            leaving = [0, 1]
        else:
            # The sides' benchmarks differ in number or order. The one that has waited longest keeps waiting.
            leaving = [max(waiting, key=lambda index: pairs_so_far(waiting[index]))]
        for index in leaving:
            states[index] = advance(index, Proceed())


def alone(worker: WorkerProcess, command: RunTest, heard: Listener) -> Iterator[Share]:
    """Run a test in one worker while the other does not exist, and yield its share of each benchmark."""
    reply = worker.ask(command)
    while isinstance(reply, Offer):
        heard(worker.side, reply)
        yield from _take_turns([worker], [reply])
        reply = worker.ask(Proceed())
    heard(worker.side, cast(Finished, reply))


def comparable(one: Offer, other: Offer) -> bool:
    return (one.workload, one.device) == (other.workload, other.device)


def _take_turns(workers: Sequence[WorkerProcess], offers: Sequence[Offer]) -> list[Share]:
    """Go A B B A until the time is up, so that neither drift nor going first favours a side."""
    turn = TakeTurn(min(offer.calls for offer in offers))
    most_rounds = min(offer.max_turns for offer in offers)
    deadline = time.monotonic() + max(offer.seconds for offer in offers)
    samples: dict[WorkerProcess, list[float]] = {worker: [] for worker in workers}
    for rounds in itertools.count(_MIN_ROUNDS, _MIN_ROUNDS):
        for worker in (*workers, *reversed(workers)):
            samples[worker].append(cast(Timed, worker.ask(turn)).seconds)
        if rounds >= most_rounds or time.monotonic() >= deadline:
            break
    return [
        Share(offer, tuple(samples[worker]), turn.calls)
        for worker, offer in zip(workers, offers, strict=True)
    ]
