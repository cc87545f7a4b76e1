"""A profile, as it is stored. This module needs no MLX."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_mlx.counting.work import OperationWork, Site


class FunctionTime(NamedTuple):
    """A Python function's own time in one call: without its calls into MLX, or to other listed functions."""

    path: str
    line: int
    function: str
    seconds: float


@dataclass(frozen=True)
class Stack:
    """The device's work for one line, reached by one chain of calls."""

    frames: tuple[int, ...]  # indices of Profile.frames, the outermost first
    module: str  # the nn.Module that was running, like "layers.*.mlp"; empty outside any
    operations: int
    seconds: float | None  # None if it is too short to time
    role: str = ""  # "compiled" or "backward" for the work of a transformed function that the line calls
    # The lines behind that work. They have no time but their `counted` work; "backward" is a line's gradient.
    parts: tuple["Stack", ...] = ()
    counted: OperationWork | None = None


@dataclass(frozen=True)
class Profile:
    """The three times are those of one call, and add up to it."""

    python_seconds: float
    building_seconds: float  # inside MLX's functions, which add operations to the graph
    evaluating_seconds: float
    functions: tuple[FunctionTime, ...] = ()  # the largest parts of python_seconds
    frames: tuple[Site, ...] = ()
    stacks: tuple[Stack, ...] = ()
    covered: float = 1.0  # the share of the call's operations that the stacks have
    untimed_seconds: float = 0.0  # of all the stacks that are too short to time
    dispatch_bound: bool = False  # if so, no stack has a time
    unread_state: tuple[int, ...] = ()  # the frames that lengthen a graph which no output needs
    undivided: str = ""  # why the stacks that have a role have no parts; it reads after "because"
    ceiling_bandwidth_gbs: float | None = None
    ceiling_gflops: dict[str, float] = field(default_factory=dict, hash=False)  # by dtype
    is_estimate: bool = False  # nothing was timed

    @property
    def seconds(self) -> float:
        return self.python_seconds + self.building_seconds + self.evaluating_seconds
