"""What the coordinator and a worker say to each other: JSON, on a socket that no test prints to.

The coordinator sends a command and waits for its one reply, so only one worker runs at a time.

    (start)     -> Collected
    RunTest     -> Offer, when the test reaches a benchmark; or Finished
    TakeTurn    -> Timed; or, if the call raises, as for Proceed
    CheckState  -> Checked
    Explain     -> Explained
    Proceed     -> the test's next Offer, or Finished

A worker that has imported the wrong code answers Refused, at any point.
"""

import json
from dataclasses import dataclass, field

from pytest_mlx.judge.memory import MemoryFigures
from pytest_mlx.counting.work import Work
from pytest_mlx.profiling.profile import FunctionTime, Profile
from pytest_mlx.results.codec import decode, encode
from pytest_mlx.results.records import METHOD, selects

PROTOCOL = f"2.{METHOD}"  # two installations can be compared only if this is equal
SLOW_CALL_SECONDS = (
    1.0  # a call this slow costs more than a process, and warming up is a negligible part of it
)


@dataclass(frozen=True)
class RunTest:
    """Each tuple has ids of the test's benchmarks."""

    test: str
    next_test: str | None  # whose fixtures stay alive
    unwanted: tuple[str, ...] = ()
    work_known: tuple[str, ...] = ()  # well enough, from the side's earlier processes
    memory_known: tuple[str, ...] = ()
    to_explain: tuple[str, ...] = ()


@dataclass(frozen=True)
class TakeTurn:
    calls: int
    refill: bool  # whether a call of its own goes first, to refill the caches


@dataclass(frozen=True)
class CheckState:
    pass


@dataclass(frozen=True)
class Explain:
    pass


@dataclass(frozen=True)
class Proceed:
    pass


@dataclass(frozen=True)
class Room:
    """The device's memory as one worker sees it."""

    held_bytes: int
    free_bytes: int
    free_counts_others: bool  # Metal gives every process its whole working set


@dataclass(frozen=True)
class Collected:
    tests: tuple[str, ...]  # those with a benchmark
    room: Room
    versions: dict[str, str] = field(default_factory=dict, hash=False)
    errors: dict[str, str] = field(default_factory=dict, hash=False)  # by the id of a file or folder

    def error_of(self, test: str) -> str | None:
        """Return why a test is missing, if its file or folder could not be collected."""
        return next((text for node, text in self.errors.items() if selects(node, test)), None)


@dataclass(frozen=True)
class CallMemory:
    """The figures of a MemoryUse, whose module cannot be imported before the project's conftest.py."""

    peak_bytes: int
    growth_bytes: int = 0
    leak_bytes: int = 0
    input_bytes: int | None = None
    retained_bytes: int | None = None
    cache_bytes: int | None = None
    total_bytes: int | None = None

    @property
    def judged(self) -> MemoryFigures:
        return MemoryFigures(self.peak_bytes, self.input_bytes, self.retained_bytes)


@dataclass(frozen=True)
class TurnPlan:
    """What warming up has found."""

    calls: int  # that fill one turn
    call_seconds: float
    batchable: bool  # False if each call has a setup, or must find the caches cold
    max_turns: int  # before memory that grows with each call runs out
    max_seconds: float  # --benchmark-max-time
    warmup_seconds: float


@dataclass(frozen=True)
class Offer:
    """A benchmark that a worker has reached."""

    id: str
    device: str
    workload: dict[str, str] = field(hash=False)
    tolerance: float | None  # the test's own
    first_call_seconds: float
    work: Work | None  # None if it was known
    memory: CallMemory | None  # likewise
    plan: TurnPlan | None  # None if nothing is timed
    room: Room
    long: bool = False  # by its count
    only_borrowed_code: bool = False  # no code of the side's own commit has run in it
    replaced_modules: tuple[str, ...] = ()  # the working tree's, loaded in place of the commit's
    rate_unit: str | None = None


@dataclass(frozen=True)
class Timed:
    seconds: float  # per call
    refill_seconds: float | None = None
    rate_seconds: dict[str, float] = field(default_factory=dict, hash=False)  # per unit of each rate


@dataclass(frozen=True)
class Checked:
    unevaluated: bool  # whether the turns so far have left work undone. Later ones include it


@dataclass(frozen=True)
class Explained:
    functions: tuple[FunctionTime, ...] | None = None
    profile: Profile | None = None  # with --mlx-profile


@dataclass(frozen=True)
class Finished:
    room: Room
    failure: str | None = None
    skipped: str | None = None  # the reason


@dataclass(frozen=True)
class Refused:
    reason: str


Command = RunTest | TakeTurn | CheckState | Explain | Proceed
Reply = Collected | Offer | Timed | Checked | Explained | Finished | Refused
_KINDS = {kind.__name__: kind for kind in (*Command.__args__, *Reply.__args__)}


def dump(message: Command | Reply) -> bytes:
    return json.dumps([type(message).__name__, message], default=encode).encode()


def load(data: bytes) -> object:
    kind, fields = json.loads(data)
    return decode(_KINDS[kind], fields)
