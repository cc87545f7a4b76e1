"""The work of one call, as counted in MLX's graph. This module needs no MLX."""

from dataclasses import dataclass, field
from typing import NamedTuple

FIGURES = ("operations", "flops", "bytes")  # "operations" covers the waits too


class OperationWork(NamedTuple):
    """The total of all the operations of one name. A tuple, which takes little room in a stored run."""

    calls: int
    flops: int
    bytes: int
    dtypes: tuple[str, ...] = ()  # the floating types, the one with the most bytes first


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

    def knows(self, figure: str) -> bool:
        """Return whether "operations", "flops" or "bytes" is fully counted."""
        # An incomplete count from an earlier release does not say which figures it lacks.
        return figure not in self.unknown if self.unknown else self.complete
