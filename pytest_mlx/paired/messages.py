"""What the driver and a worker say to each other, pickled, on a socket that no test prints to.

The driver sends a command and waits for its one reply, so only one worker runs at a time.

    Invocation  -> Collected
    RunTest     -> Offer, when the test reaches a benchmark; or Finished. Sent again, it lets the test go on.
    TakeTurn    -> Turn
    CHECK_STATE -> whether the turns so far have left work undone. Later ones include it.
    EXPLAIN     -> the Measurement, with profiles

If a call raises, the test goes on, and the reply is as for RunTest. A worker that has imported the wrong code
answers Refused, at any point.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_mlx.results.records import METHOD

if TYPE_CHECKING:  # MLX must not be imported before the project's conftest.py
    from pytest_mlx.hardware import HardwareInfo
    from pytest_mlx.measure.timing import Plan
    from pytest_mlx.results.measurement import Measurement

PROTOCOL = f"5.{METHOD}"  # two installations can be compared only if this is equal
# A call this slow costs more than a process, and warming up is a negligible part of it.
SLOW_CALL_SECONDS = 1.0
CHECK_STATE, EXPLAIN = "check state", "explain"


@dataclass(frozen=True)
class Side:
    name: str  # for messages, like "the base (1a2b3c4d5e)"
    tree: Path
    commit: str | None = None  # None for the working tree
    python: str | None = None  # an environment of its own
    borrowed: frozenset[Path] = frozenset()  # the benchmarks' paths, if it has the working tree's
    helpers: tuple[str, ...] = ()  # the modules among the benchmarks' paths that the working tree has edited


class RunTest(NamedTuple):
    """Benchmarks are given by id."""

    test: str
    next_test: str | None = None  # whose fixtures stay alive
    known: Mapping[str, Offer] = {}  # from the side's earlier processes: work and memory need no repeat
    long: Mapping[str, bool] = {}  # the first side to get there decides, so that both make as many calls
    locate: Mapping[str, str] = {}  # the verdict on each output that differs, whose place is wanted


class TakeTurn(NamedTuple):
    calls: int
    refill: bool  # whether a call of its own goes first, to refill the caches


class Turn(NamedTuple):
    seconds: float  # per call
    refill_seconds: float | None
    rate_seconds: dict[str, float]  # per item of each rate


class Room(NamedTuple):
    """The device's memory as one worker sees it."""

    held_bytes: int
    free_bytes: int
    free_counts_others: bool  # Metal gives every process its whole working set


class Collected(NamedTuple):
    room: Room
    hardware: HardwareInfo
    versions: dict[str, str]
    ids: dict[str, str]  # as in Invocation
    tests: tuple[str, ...]  # those with a benchmark
    selected: tuple[str, ...]  # those of them that -k, -m and the side's own settings leave
    errors: dict[str, str]  # by the id of a file or folder


class Offer(NamedTuple):
    """A benchmark that a worker has reached."""

    room: Room
    measured: Measurement  # without samples
    plan: Plan | None  # None if nothing is timed
    batchable: bool = True  # False if each call has a setup, or must find the caches cold
    max_seconds: float = 0.0  # --benchmark-max-time
    long: bool = False  # by its count


class Finished(NamedTuple):
    room: Room
    failure: str | None = None
    skipped: str | None = None  # the reason


class Refused(NamedTuple):
    reason: str
