"""One benchmark in the workers of a pair: timing it in turns, and whether there is room for both."""

import functools
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_mlx.measure.turns import take_turns
from pytest_mlx.paired.messages import (
    CHECK_STATE,
    EXPLAIN,
    SLOW_CALL_SECONDS,
    Offer,
    Room,
    Side,
    TakeTurn,
    Turn,
)
from pytest_mlx.paired.process import WorkerProcess
from pytest_mlx.results.measurement import Measurement

Offers = Mapping[WorkerProcess, Offer]
_SHARE_OF_MAX_TIME = 0.3  # for one pair's turns, so that the least four pairs take about --benchmark-max-time
_LONG_TURN_SECONDS = 0.02  # one this long refills the caches in a negligible part of its time
# So many calls in a row meet any cost with a period up to this. They may take this share of the time.
_LONGEST_PERIOD, _SHARE_FOR_PERIOD = 16, 0.6


class NotTogetherError(Exception):
    """The device does not hold this test twice, or the sides reach its benchmarks in another order."""


class _CallRaisedError(Exception):
    """A worker has left the benchmark, and its test has gone on."""


def check_room(room: Room, other_worker_bytes: int, driver_bytes: int) -> None:
    """Raise NotTogetherError unless the other worker can come to hold as much as this one."""
    if room.free_counts_others:
        needed = room.held_bytes - other_worker_bytes
    else:
        needed = room.held_bytes + driver_bytes
    if needed > room.free_bytes:
        raise NotTogetherError


def measure(offers: Offers, explain: bool) -> dict[tuple[Side, str], Measurement]:
    """Return each side's measurement, by side and id; none if a call raises."""
    plans = [offer.plan for offer in offers.values() if offer.plan]
    if not plans:
        return {(worker.side, offer.measured.id): offer.measured for worker, offer in offers.items()}
    calls = min(plan.calls for plan in plans)
    is_short = calls * min(plan.call_seconds for plan in plans) < _LONG_TURN_SECONDS
    command = TakeTurn(calls, refill=is_short and all(offer.batchable for offer in offers.values()))
    try:
        for _ in range(2):  # again, if the calls leave work undone
            turns = _alternate(offers, command)
            checks = [_ask(worker, CHECK_STATE) for worker in offers]
            if not any(checks):
                break
        found = [_ask(worker, EXPLAIN) if explain else offer.measured for worker, offer in offers.items()]
    except _CallRaisedError:
        return {}
    return {
        (worker.side, measured.id): replace(
            measured,
            samples=tuple(turn.seconds for turn in own),
            refills=tuple(turn.refill_seconds for turn in own if turn.refill_seconds),
            rates={name: tuple(turn.rate_seconds[name] for turn in own) for name in own[0].rate_seconds},
            calls=calls,
            unevaluated=any(checks),
        )
        for worker, measured, own in zip(offers, found, turns, strict=True)
    }


def _ask(worker: WorkerProcess, command: object) -> Any:
    offer = worker.state
    reply = worker.ask(command)
    if worker.state is not offer:
        raise _CallRaisedError
    return reply


def _alternate(offers: Offers, command: TakeTurn) -> list[list[Turn]]:
    plans = [offer.plan for offer in offers.values() if offer.plan]
    max_seconds = max(offer.max_seconds for offer in offers.values())
    deadline = time.monotonic() + _SHARE_OF_MAX_TIME * max_seconds

    def enough(turns: list[list[Turn]]) -> bool:
        rounds = len(turns[0])
        # Slow calls are better spent on further pairs, which balance the order among themselves.
        if rounds % 2 and min(plan.call_seconds for plan in plans) < SLOW_CALL_SECONDS:
            return False
        if rounds >= min(plan.max_rounds for plan in plans):  # memory that grows with each call would run out
            return True
        call_seconds = max(min(turn.seconds for turn in own) for own in turns)
        may_have_missed_a_period = (
            rounds * (command.calls + command.refill) < _LONGEST_PERIOD
            and _LONGEST_PERIOD * call_seconds <= _SHARE_FOR_PERIOD * max_seconds
        )
        return time.monotonic() >= deadline and not may_have_missed_a_period

    return take_turns([functools.partial(_ask, worker, command) for worker in offers], enough)
