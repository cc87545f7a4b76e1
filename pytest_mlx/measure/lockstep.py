"""Making MLX allocate and free in the same order on every call.

MLX allocates an operation's output when it queues the operation, and frees the inputs once the device has
run it, so a peak depends on how far the queue gets ahead of the device. Over its memory limit, MLX instead
waits for each batch of operations (a Metal command buffer, a CUDA graph) before it queues the next.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx

_CPU_BATCH = 10  # DISPATCHES_PER_TASK in mlx/backend/cpu/encoder.h
_MAX_PROBES = 5 * _CPU_BATCH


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
            if sys.platform == "linux":
                from pytest_mlx.measure.linux_threads import one_thread_at_a_time

                # A CPU stream's thread would start on a batch while the rest is still being queued.
                stack.enter_context(one_thread_at_a_time())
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
