"""A workload's peak device memory, and what it leaks."""

import gc
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import mlx.core as mx

from pytest_mlx.measure.lockstep import lockstep
from pytest_mlx.measure.workload import Workload

T = TypeVar("T")
# Some code needs more on one call in several. A time limit would let the load decide whether that shows.
_CALLS = 8
_CALLS_IF_GROWING = 4  # each may take a lot
_LEAK_CALLS = 5
_ROUNDING_BYTES = 64 * 1024  # the allocator rounds each buffer up to a page


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int  # the rise above what was in use before the call; the highest seen
    growth_bytes: int = 0  # per call, whoever holds it
    leak_bytes: int = 0  # per call, and not held by the state passed in
    input_bytes: int | None = None
    retained_bytes: int | None = None
    cache_bytes: int | None = None


def peak_of(workload: Workload, call: Callable[[], T]) -> tuple[int, T]:
    """Run `call`. Return how far the memory in use rose during it, and what it returned."""
    workload.synchronize()
    gc.collect(1)  # so that the collector runs at the same points of every call
    with lockstep():
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        outcome = call()
        workload.synchronize()
        return max(0, mx.get_peak_memory() - before), outcome


def clear_caches() -> None:
    """Garbage that is freed during a call would lower its peak."""
    gc.collect()
    mx.clear_cache()


def measure_memory(workload: Workload) -> MemoryUse:
    """Call clear_caches() first, at any time since the last workload."""
    peaks, in_use = list[int](), list[int]()
    while len(peaks) < _CALLS_IF_GROWING or (len(peaks) < _CALLS and not _growth_per_call(in_use)):
        workload.prepare()
        peaks.append(peak_of(workload, lambda: workload.run(1))[0])
        in_use.append(mx.get_active_memory())
    found = MemoryUse(max(peaks))
    if in_use[-1] <= in_use[0]:
        return found

    in_use, in_state = [], []
    for _ in range(_LEAK_CALLS):
        workload.time_round(1)
        gc.collect()  # a cycle that is waiting for the collector is no leak
        workload.synchronize()
        in_use.append(mx.get_active_memory())
        in_state.append(workload.state_bytes())
    growth = _growth_per_call(in_use)
    held = max(0, in_state[-1] - in_state[0]) // (_LEAK_CALLS - 1)
    explained = held and growth <= 1.1 * held + _ROUNDING_BYTES
    return replace(found, growth_bytes=growth, leak_bytes=0 if explained else max(0, growth - held))


def _growth_per_call(readings: list[int]) -> int:
    """0 unless memory rose more than once and never fell."""
    steps = [after - before for before, after in itertools.pairwise(readings)]
    return sum(steps) // len(steps) if min(steps) >= 0 and sum(map(bool, steps)) > 1 else 0
