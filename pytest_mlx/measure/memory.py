"""The device memory that a workload is given, needs, keeps and leaks."""

import gc
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

from pytest_mlx.measure.graph import Listing, UnreadableError
from pytest_mlx.measure.lockstep import lockstep
from pytest_mlx.measure.memory_use import MemoryUse as MemoryUse
from pytest_mlx.measure.reach import given_arrays, streams_among
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.workload import Workload

T = TypeVar("T")
# Some code needs more on one call in several. A time limit would let the load decide whether that shows.
_CALLS = 8
_CALLS_IF_GROWING = 4  # each may take a lot
_LEAK_CALLS = 5
_ROUNDING_BYTES = 64 * 1024  # the allocator rounds each buffer up to a page


def peak_of(workload: Workload, call: Callable[[], T]) -> tuple[int, T]:
    """Run `call`. Return how far the memory in use rose during it, and what it returned."""
    workload.synchronize()
    gc.collect(1)  # so that the collector runs at the same points of every call
    with lockstep(workload.streams):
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
    """Call clear_caches() first, at any time since the last workload. The last call is an ordinary one."""
    peaks, retained, in_use = list[int](), list[int](), list[int]()
    most = 1 if workload.long else _CALLS
    if workload.long:  # a library may have a stream of its own, as mlx-lm does
        workload.streams = streams_among(gc.get_objects())
    while len(peaks) < most and not (len(peaks) >= _CALLS_IF_GROWING and _growth_per_call(in_use)):
        workload.prepare("memory")
        if not peaks:
            input_bytes = _size_of(given_arrays(workload.passed()))
        peak, kept = peak_of(workload, lambda: _retained_by_call(workload))
        peaks.append(peak)
        retained.append(kept)
        in_use.append(mx.get_active_memory())
    workload.prepare("memory")
    mx.clear_cache()
    workload.run(1)
    workload.synchronize()
    cache_bytes = mx.get_cache_memory()
    growth, leak = measure_growth(workload) if mx.get_active_memory() > in_use[0] else (0, 0)
    return MemoryUse(max(peaks), growth, leak, input_bytes, max(retained), cache_bytes)


def _size_of(arrays: list[mx.array]) -> int:
    """Return their bytes. Two objects may stand for one array."""
    try:
        names: Sequence[object] = Listing(arrays).roots
    except UnreadableError:
        names = range(len(arrays))
    return sum({name: one.nbytes for name, one in zip(names, arrays, strict=True)}.values())


def _retained_by_call(workload: Workload) -> int:
    before = mx.get_active_memory()
    output, arrays = workload.lazy_call()
    evaluate(arrays, output)
    workload.synchronize()
    return max(0, mx.get_active_memory() - before)


def measure_growth(workload: Workload) -> tuple[int, int]:
    """Return the growth per call, and the part of it that is a leak."""
    in_use, in_state = [], []
    for _ in range(_LEAK_CALLS):
        workload.prepare("memory")
        workload.run(1)
        gc.collect()  # a cycle that is waiting for the collector is no leak
        workload.synchronize()
        in_use.append(mx.get_active_memory())
        in_state.append(workload.state_bytes())
    growth = _growth_per_call(in_use)
    held = max(0, in_state[-1] - in_state[0]) // (_LEAK_CALLS - 1)
    explained = held and growth <= 1.1 * held + _ROUNDING_BYTES
    return growth, 0 if explained else max(0, growth - held)


def _growth_per_call(readings: list[int]) -> int:
    """0 unless memory rose more than once and never fell."""
    steps = [after - before for before, after in itertools.pairwise(readings)]
    return sum(steps) // len(steps) if min(steps) >= 0 and sum(map(bool, steps)) > 1 else 0
