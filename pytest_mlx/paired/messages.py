"""What the coordinator and a worker say to each other: JSON, on a socket that no test prints to.

The coordinator sends a command and waits for its one reply, so only one worker runs at a time.

    (start)     -> Collected
    RunTest     -> Offer, when the test reaches a benchmark; or Finished
    TakeTurn    -> Timed
    Proceed     -> the test's next Offer, or Finished

A worker that has imported the wrong code answers Refused, at any point.
"""

import json
from dataclasses import dataclass, field

from pytest_mlx.counting.work import Work
from pytest_mlx.results.codec import decode, encode
from pytest_mlx.results.records import METHOD

PROTOCOL = f"1.{METHOD}"  # two installations can be compared only if this is equal


@dataclass(frozen=True)
class RunTest:
    test: str
    next_test: str | None  # whose fixtures stay alive
    wanted: tuple[str, ...] | None  # the benchmarks to offer; None for all


@dataclass(frozen=True)
class TakeTurn:
    calls: int


@dataclass(frozen=True)
class Proceed:
    pass


@dataclass(frozen=True)
class Memory:
    """The device's memory as one worker sees it."""

    held_bytes: int
    free_bytes: int
    free_counts_others: bool  # Metal gives every process its whole working set


@dataclass(frozen=True)
class Collected:
    tests: tuple[str, ...]  # those with a benchmark
    memory: Memory
    versions: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Offer:
    """A benchmark that is warm, and ready for its turns."""

    id: str
    device: str
    workload: dict[str, str] = field(hash=False)
    tolerance: float | None  # the test's own
    calls: int  # that fill one turn
    max_turns: int  # before memory that grows with each call runs out
    seconds: float  # to spend on the turns of one pair
    warmup_seconds: float
    peak_memory_bytes: int
    work: Work
    leaks: bool
    memory: Memory


@dataclass(frozen=True)
class Timed:
    seconds: float  # per call


@dataclass(frozen=True)
class Finished:
    memory: Memory
    failure: str | None = None
    skipped: str | None = None  # the reason


@dataclass(frozen=True)
class Refused:
    reason: str


Command = RunTest | TakeTurn | Proceed
Reply = Collected | Offer | Timed | Finished | Refused
_KINDS = {kind.__name__: kind for kind in (*Command.__args__, *Reply.__args__)}


def dump(message: Command | Reply) -> bytes:
    return json.dumps([type(message).__name__, message], default=encode).encode()


def load(data: bytes) -> object:
    kind, fields = json.loads(data)
    return decode(_KINDS[kind], fields)
