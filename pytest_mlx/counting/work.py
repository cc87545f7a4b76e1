"""The work of one call, as counted in MLX's graph, and its cost. This module needs no MLX."""

import math
from collections import Counter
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
    terms: dict[str, int] = {}  # noqa: RUF012  # as in Work


class Weights(NamedTuple):
    """What a device takes for each part of a count. Being constants, they give it one cost in every run."""

    bytes_per_second: float
    flops_per_second: float
    kernel_seconds: float
    wait_seconds: float  # for the device to empty its queue and start again
    host_seconds: float  # for Python to build an operation
    result_seconds: float  # the wait for the call's result
    name: str = ""
    slow_types: tuple[tuple[str, float], ...] = ()  # how many times as long a FLOP takes in each

    def of_line(self, one: "LineWork | Work") -> float:
        terms = Counter(one.terms)
        flops = one.flops + sum(terms[dtype] * (factor - 1) for dtype, factor in self.slow_types)
        return (
            one.bytes / self.bytes_per_second
            + flops / self.flops_per_second
            + (one.operations - terms["views"]) * self.kernel_seconds
            + (one.waits - terms["overlapped"]) * self.wait_seconds
            + terms["idle"] * self.host_seconds
            + terms["traced"] * _TRACING_SECONDS
        )

    def of_operation(self, one: OperationWork, name: str = "") -> float:
        return self.of_line(LineWork("", "", 0 if name in VIEWS else one.calls, one.flops, one.bytes))

    def of_work(self, work: "Work") -> float:
        return self.of_line(work) + self.result_seconds

    def of_calls(self, work: "Work") -> float:
        """Return the mean cost of the calls that were counted, for work that varies."""
        return (self.of_work(work) + self.of_work(work.later or work)) / 2

    def for_counts(self, *counts: "Work") -> "Weights":
        """Return the weights for comparing these. Where one lacks its shapes, only operations cost."""
        weights = counts[0].weights or self
        if all(work.knows("bytes") for work in counts):
            return weights
        return weights._replace(bytes_per_second=math.inf, flops_per_second=math.inf)


_TRACING_SECONDS = 10e-6  # for Python and mx.compile to make one operation of a compiled function
# Round figures for a Mac. A small benchmark is part of a larger graph, so it bears only part of one wait.
METAL = Weights(200e9, 5e12, 3e-6, 150e-6, 1e-6, 30e-6, "Metal")


class Speed(NamedTuple):
    """An estimate for one chip of the table."""

    seconds: float
    rates: dict[str, float]
    memory_gb: float | None = None  # the least that the chip is sold with and the benchmark fits in


@dataclass(frozen=True)
class Estimate:
    """A benchmark on a machine, worked out from its count. What could not be estimated is None."""

    machine: str
    limit_bytes: int
    buffer_bytes: int | None = None  # the largest array that the machine allows
    seconds: float | None = None
    seconds_range: tuple[float, float] | None = None
    rates: dict[str, float] = field(default_factory=dict, hash=False)
    unit: str = ""  # what the rates count
    rate_ranges: dict[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    memory_bytes: int | None = None  # all that is needed, at the peak
    fits: bool | None = None
    smallest_mac: str | None = None  # that it fits
    chips: dict[str, Speed] = field(default_factory=dict, hash=False)
    made_up: tuple[str, ...] = ()  # the lines that read a value which was not computed
    lacks: tuple[str, ...] = ()  # the rates that do not come from a clock


@dataclass(frozen=True)
class Advice:
    """A known mistake. docs/advice.md lists the kinds."""

    kind: str
    line: str  # "path:line"
    message: str
    saving: float  # a share of the estimated time
    source: str = ""  # the line's text
    introduced: bool = False  # whether the base was counted, and lacks it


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
    # What else its cost depends on: the "views" among its operations, the waits that are "overlapped" with
    # queued work, the operations that are built while the device is "idle" or are "traced" by mx.compile,
    # and the FLOPs in each type.
    terms: dict[str, int] = field(default_factory=dict, compare=False)
    weights: Weights | None = field(default=None, compare=False)  # if it is not of the device that it ran on
    # By the graph: how far the memory in use rises, and the largest array that is allocated.
    peak_bytes: int = field(default=0, compare=False)
    largest_bytes: int = field(default=0, compare=False)
    no_metal: tuple[str, ...] = field(default=(), compare=False)  # lines that asked for Metal in vain
    estimate: Estimate | None = field(default=None, compare=False)  # before its memory is known
    advice: tuple[Advice, ...] = field(default=(), compare=False)  # however small; see Result.advice

    @property
    def machine(self) -> str | None:
        """What it was counted for; None for the device that it ran on."""
        return self.weights.name if self.weights else None

    @property
    def peaks(self) -> list[int]:
        """Those of the calls that were counted."""
        return [self.peak_bytes, (self.later or self).peak_bytes]

    def does_as(self, other: "Work") -> bool:
        """Return whether it has the other's work, and orders it alike."""
        return self == other and self.terms == other.terms

    def knows(self, figure: str) -> bool:
        """Return whether "operations", "flops" or "bytes" is fully counted."""
        return figure not in self.unknown
