"""The work of one call, as counted in MLX's graph. This module needs no MLX."""

from dataclasses import dataclass, field
from typing import NamedTuple

FIGURES = ("operations", "flops", "bytes")  # "operations" covers the waits too
# Operations that move no data, unless the layout of their input forces a copy.
VIEWS = frozenset(
    {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Broadcast", "Transpose", "Slice", "Split"}
    | {"AsStrided", "View", "Copy", "Depends", "StopGradient", "Contiguous"}
)
FLOAT_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}


class OperationWork(NamedTuple):
    """The total of all the operations of one name. A tuple, which takes little room in a stored run."""

    calls: int
    flops: int
    bytes: int
    dtypes: tuple[str, ...] = ()  # the floating types, the one with the most bytes first


class Site(NamedTuple):
    """A source line."""

    path: str  # relative to the folder that it is imported from
    line: int
    function: str
    source: str

    @property
    def key(self) -> str:
        return f"{self.path}:{self.line}"


class LineWork(NamedTuple):
    """The work that one source line asks for, over all the times that it runs."""

    function: str
    source: str  # the line's text
    operations: int = 0
    flops: int = 0
    bytes: int = 0
    waits: int = 0
    dtypes: tuple[str, ...] = ()
    kinds: dict[str, int] = {}  # noqa: RUF012  # its operations by name, without views
    backward: bool = False  # whether it asks for a backward pass
    # Estimated from the graph: the memory that its arrays hold at the call's peak, and after the call.
    peak_bytes: int = 0
    retained_bytes: int = 0
    result_dtype: str = ""  # the widest floating type that it hands to another line
    result_order: int = 0  # lower for a line that does so earlier in the call


@dataclass(frozen=True)
class Work:
    """What one call asks MLX to do. Unless it is `complete`, the figures leave out what `missing` names."""

    operations: int = 0  # a fused region of a compiled function is one
    flops: int = 0
    bytes: int = 0  # read and written
    waits: int = 0  # how often the function stops for MLX to evaluate
    dtypes: frozenset[str] = frozenset()  # the floating types computed in
    by_operation: dict[str, OperationWork] = field(default_factory=dict, hash=False)
    complete: bool = True
    missing: tuple[str, ...] = ()
    repeatable: bool | None = None  # whether a second call gave the same count; None if there was none
    unknown: frozenset[str] = frozenset()  # the FIGURES that are not fully counted
    # The version of the cost rules, costs.RULES_VERSION. Counts under different rules cannot be compared.
    rules: int = field(default=1, compare=False)
    # By "path:line". In the order in which the lines first ran. Code that has only moved does equal work.
    by_line: dict[str, LineWork] = field(default_factory=dict, compare=False)
    # Below 1 for a long call: FLOPs, bytes and lines are scaled up from this share of its operations.
    sample: float = 1.0
    # Both by "path:line": the lines that call one, the nearest first, and those that make its inputs.
    callers: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    feeders: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    # In a benchmark whose count does not repeat: that of a later call, the same one in every run.
    later: "Work | None" = field(default=None, compare=False)

    def knows(self, figure: str) -> bool:
        """Return whether "operations", "flops" or "bytes" is fully counted."""
        return figure not in self.unknown
