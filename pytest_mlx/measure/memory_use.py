"""The memory figures of a call, as they are measured, sent and judged. This module needs no MLX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int  # the rise above what was in use before the call; the highest seen
    growth_bytes: int = 0  # per call, whoever holds it
    leak_bytes: int = 0  # per call, and not held by the state passed in
    input_bytes: int | None = None  # the arrays that a call is given, weights included; not judged
    retained_bytes: int | None = None  # the rise that remains after a call, while its output lives
    cache_bytes: int | None = None  # in MLX's buffer cache after a call that began with it empty
    total_bytes: int | None = None  # all that is held for the benchmark at the peak, wherever it is kept
    # What earlier tests have left and the total lacks, if the call reads any array of theirs.
    leftover_bytes: int = 0
    lacks_total: bool = False  # it was looked for, and cannot be known
