"""The device memory that a workload holds, needs, keeps and leaks."""

import contextlib
import gc
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module

from pytest_mlx.measure.graph import Listing, UnreadableError, computed_arrays
from pytest_mlx.measure.intercept import OlderThreads, can_intercept, intercepted, leaves, observed
from pytest_mlx.measure.lockstep import lockstep
from pytest_mlx.measure.memory_use import MemoryUse as MemoryUse
from pytest_mlx.measure.reach import find_arrays, streams_among
from pytest_mlx.measure.state import WeakArrays, by_id, evaluate, imported, live_arrays, set_aside
from pytest_mlx.measure.workload import Call, Workload

T = TypeVar("T")
# Code whose memory grows with every call is stopped before it exhausts the machine.
MOST_GROWTH_BYTES = 512 * 2**20
# Some code needs more on one call in several. A time limit would let the load decide whether that shows.
_CALLS = 8
# Runs of calls. Memory that grows in each at no less than half its last rate is no cache that is filling.
_FILLING_CALLS, _FEW_CALLS = (8, 16, 32, 64, 128, 256), (2, 4, 8)
_ROUNDING_BYTES = 64 * 1024  # the allocator rounds each buffer up to a page


def peak_of(
    workload: Workload, call: Callable[[], T], read: Callable[[list[mx.array]], None] = lambda arrays: None
) -> tuple[int, T]:
    """Run `call`. Return how far the memory in use rose during it, and what it returned.

    `read` gets the arrays of each evaluation. Those that the count's sample leaves out are left out here too.
    """
    peak, positions, caller = 0, itertools.count(), threading.get_ident()

    @contextlib.contextmanager
    def evaluating(arrays: list[mx.array], waits: bool) -> Iterator[None]:
        nonlocal peak
        if threading.get_ident() != caller or next(positions) not in workload.unsampled:
            read(arrays)
            yield
            return
        peak = max(peak, mx.get_peak_memory())
        mx.set_memory_limit(usual_limit)
        yield
        workload.synchronize()
        gc.collect()
        mx.set_memory_limit(0)
        mx.reset_peak_memory()

    workload.synchronize()
    with lockstep(workload.streams) as usual_limit, contextlib.ExitStack() as stack:
        if gc.isenabled():  # when it runs by itself depends on all else that the process has done
            stack.callback(gc.enable)
            gc.disable()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        with observed(evaluating):
            outcome = call()
        workload.synchronize()
        return max(before, peak, mx.get_peak_memory()) - before, outcome


def clear_caches() -> None:
    """Garbage that is freed during a call would lower its peak."""
    gc.collect()
    mx.clear_cache()


def measure_memory(workload: Workload) -> MemoryUse:
    """Call clear_caches() first, at any time since the last workload. The last call is an ordinary one."""
    older = OlderThreads()
    with older.held():
        return _measure(workload, older)


def _measure(workload: Workload, older: OlderThreads) -> MemoryUse:
    if workload.long or workload.unsampled:  # a library may have a stream of its own, as mlx-lm does
        workload.streams = streams_among(gc.get_objects())
    workload.prepare("memory")
    reads, before = _Reads(), mx.get_active_memory()
    with intercepted(reads.note_slice):
        peak, (retained, call) = peak_of(workload, lambda: _retained_by_call(workload), reads.note)
    in_cycles = call.in_cycles
    del call
    left = mx.get_active_memory()
    del in_cycles
    gc.collect()
    in_use, (held, leftover) = mx.get_active_memory(), reads.held_bytes()
    held_before, garbage = held - (in_use - before), left - in_use
    # The peak is a rise, so it lacks what takes the place of the state that a call drops first.
    beside_the_peak = held_before + garbage + max(0, before - reads.least_in_use)

    least_peak = peak
    for _ in range(0 if workload.long else _CALLS - 1):
        if mx.get_active_memory() > in_use + MOST_GROWTH_BYTES:
            break
        workload.prepare("memory")
        rise, kept = peak_of(workload, lambda: _retained_by_call(workload)[0])
        least_peak, peak, retained = min(least_peak, rise), max(peak, rise), max(retained, kept)
    grown, cache_bytes = in_use - before, None
    if not (workload.counted_peaks and workload.long):
        workload.prepare("memory")
        mx.clear_cache()
        workload.run(1)
        workload.synchronize()
        grown, cache_bytes = mx.get_active_memory() - in_use, mx.get_cache_memory()
    growth, leak = _measure_growth(workload, grown)
    if counted := workload.counted_peaks:  # the allocator shows only how far calls differ
        peak = max(*counted, min(counted) + peak - least_peak)
    # What an older thread holds depends on how far it has come.
    total = beside_the_peak + peak if reads.are_known and not older.use_mlx else None
    return MemoryUse(
        peak, growth, leak, workload.input_bytes, retained, cache_bytes, total, leftover, total is None
    )


def _retained_by_call(workload: Workload) -> tuple[int, Call]:
    before = mx.get_active_memory()
    call = workload.lazy_call()
    evaluate(call.arrays, call.output)
    workload.synchronize()
    return max(0, mx.get_active_memory() - before), call


class _Reads:
    """Which of the arrays that are set aside a call reads."""

    def __init__(self) -> None:
        self.are_known = can_intercept()
        self.least_in_use = mx.get_active_memory()  # as an evaluation begins
        self._unread = WeakArrays(by_id(computed_arrays(list(set_aside.values()))))
        self._whole: set[int] = set()
        self._slice_bytes: dict[int, int] = {}

    def note(self, arrays: list[mx.array]) -> None:
        self.least_in_use = min(self.least_in_use, mx.get_active_memory())
        if not (self._unread and arrays):
            return
        unread = dict(self._unread)
        try:
            graph = Listing([*arrays, *unread.values()]).graph()
        except UnreadableError:
            self.are_known = False
            return
        sliced = {node.inputs[0] for node in graph.nodes if node.name == "Slice"}
        used = {name for node in graph.nodes if node.name != "Slice" for name in node.inputs + node.outputs}
        for key, name in zip(unread, graph.roots[len(arrays) :], strict=True):
            if name in used or (name in sliced and key not in self._slice_bytes):
                self._whole.add(key)
                del self._unread[key]

    def note_slice(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Of a table that an earlier test has grown, only the slice that is read is this call's."""
        result = call(function, args, kwargs)
        if function is mx.array.__getitem__ and (key := id(args[0])) in self._unread and key not in imported:
            self._slice_bytes[key] = max(result.nbytes, self._slice_bytes.get(key, 0))
        return result

    def held_bytes(self) -> tuple[int, int]:
        """Return the size of the test's own arrays and of those that the call has read; and of leftovers."""
        own = [one for one in live_arrays() if id(one) in self._whole or id(one) not in set_aside]
        held = by_id(computed_arrays(own))
        # A model counts as a whole, as it would if this test had been the first to load it.
        weights: list[mx.array] = []
        for one in gc.get_objects():
            if issubclass(type(one), Module):
                with contextlib.suppress(RecursionError):  # it holds its parent
                    parameters = leaves(one.parameters())
                    if any(id(part) in held for part in parameters):
                        weights += parameters
        held |= by_id(computed_arrays(weights))
        lazy = sum(one.nbytes for key, one in by_id(weights).items() if key not in held)
        slices = sum(size for key, size in self._slice_bytes.items() if key not in held)
        total = _buffer_bytes(evaluate(list(held.values()))) + lazy + slices
        if all(key in imported for key in (*self._whole, *self._slice_bytes)):
            return total, 0
        return total, _buffer_bytes(
            [one for key, one in self._unread.items() if key not in held and key not in imported]
        )


def _buffer_bytes(arrays: list[mx.array]) -> int:
    if hasattr(mx, "get_array_buffer_size"):
        return mx.get_array_buffer_size(arrays)
    return sum(one.nbytes for one in arrays)  # an older MLX does not tell what a view holds


def _measure_growth(workload: Workload, grown: int) -> tuple[int, int]:
    """Return the growth per call, and the part that no argument holds. `grown` is that of the last calls."""
    if grown <= 0:
        return 0, 0
    start = in_use = _in_use_after(workload, 0)
    growth = held = 0
    for calls in _FEW_CALLS if workload.long or grown > MOST_GROWTH_BYTES / 2 else _FILLING_CALLS:
        if growth and in_use - start + calls * growth > MOST_GROWTH_BYTES:
            break
        before, held_before = in_use, _argument_bytes(workload)
        in_use = _in_use_after(workload, calls)
        if in_use - before <= calls * growth / 2:
            return 0, 0
        growth = math.ceil((in_use - before) / calls)
        held = max(0, _argument_bytes(workload) - held_before) // calls
    is_state = held and growth <= 1.1 * held + _ROUNDING_BYTES
    return growth, 0 if is_state else growth - held


def _argument_bytes(workload: Workload) -> int:
    return sum(one.nbytes for one in find_arrays(workload.passed()))


def _in_use_after(workload: Workload, calls: int) -> int:
    for _ in range(calls):
        workload.prepare("memory")
        workload.run(1)
    gc.collect()  # a cycle that is waiting for the collector is no leak
    workload.synchronize()
    return mx.get_active_memory()
