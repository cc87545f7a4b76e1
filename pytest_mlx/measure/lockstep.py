"""Making MLX allocate and free in the same order on every call.

MLX allocates an operation's output when it queues the operation, and frees the inputs once the device has
run it, so a peak depends on how far the queue gets ahead of the device. Over its memory limit, MLX instead
waits for each batch of operations (a Metal command buffer, a CUDA graph) before it queues the next.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import psutil

_CPU_BATCH = 10  # DISPATCHES_PER_TASK in mlx/backend/cpu/encoder.h
_MAX_PROBES = 5 * _CPU_BATCH
_WAKE_SECONDS = 0.0005


@contextlib.contextmanager
def lockstep(streams: Iterable[Any] = ()) -> Iterator[int]:
    """Run MLX one batch at a time inside, on the default stream and on these. Time nothing there.

    Yield the usual memory limit.
    """
    with contextlib.ExitStack() as stack:
        limit = mx.set_memory_limit(0)
        stack.callback(mx.set_memory_limit, limit)
        # A cached buffer may be larger than the one asked for, and counts in full.
        stack.callback(mx.set_cache_limit, mx.set_cache_limit(0))
        mx.clear_cache()
        if mx.default_device().type == mx.cpu:
            # A CPU stream's thread would start on a batch while the rest is still being queued.
            _run_one_thread_at_a_time(stack)
            _start_a_cpu_batch()
            for stream in streams:
                if stream.device.type == mx.cpu:
                    with mx.stream(stream):
                        _start_a_cpu_batch()
        yield limit


def _start_a_cpu_batch() -> None:
    """A CPU stream counts off its batches across evaluations, so earlier work decides where they end.

    Each probe is one dispatch short of a batch, and so starts one place earlier than the one before.
    The only probe that MLX queues without waiting is the one at the start of a batch.
    """
    for _ in range(_MAX_PROBES):
        probe = mx.array([1, 2]).astype(mx.int8)  # two dispatches, and the evaluation adds one
        for _ in range(_CPU_BATCH - 4):
            probe = mx.stop_gradient(probe)
        before = mx.get_active_memory()
        mx.async_eval(probe)
        waited = mx.get_active_memory() <= before  # the input has been freed, and the output is smaller
        mx.synchronize()
        if not waited:
            return


def _run_one_thread_at_a_time(stack: contextlib.ExitStack) -> None:
    """Until `stack` ends, put all threads on one core, under a policy in which waking does not preempt."""
    if sys.platform != "linux":  # which allows any user these settings
        return
    before: dict[int, tuple[set[int], int]] = {}
    own = os.sched_getaffinity(0), os.sched_getscheduler(0)
    core, done = {psutil.Process().cpu_num()}, threading.Event()

    def schedule(thread: int, cores: set[int], policy: int) -> None:
        with contextlib.suppress(OSError):  # it has ended, or a sandbox refuses
            os.sched_setaffinity(thread, cores)
            if os.sched_getscheduler(thread) in (os.SCHED_OTHER, os.SCHED_BATCH):  # others need privileges
                os.sched_setscheduler(thread, policy, os.sched_param(0))

    def wake() -> None:
        """MLX spins while it waits, and would keep the core until the kernel's next tick, up to 10 ms."""
        schedule(threading.get_native_id(), core, os.SCHED_OTHER)
        while not done.wait(_WAKE_SECONDS):
            pass

    @stack.callback
    def restore() -> None:
        for thread in _threads():
            schedule(thread, *before.get(thread, own))  # a new thread has inherited ours

    for thread in _threads():
        with contextlib.suppress(OSError):  # it has ended
            before[thread] = os.sched_getaffinity(thread), os.sched_getscheduler(thread)
            schedule(thread, core, os.SCHED_BATCH)
    waker = threading.Thread(target=wake, daemon=True)
    waker.start()
    stack.callback(waker.join)
    stack.callback(done.set)


def _threads() -> list[int]:
    return [int(path.name) for path in Path("/proc/self/task").glob("*")]
