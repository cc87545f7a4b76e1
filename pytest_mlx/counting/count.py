"""Counting a function once, as a test does, or on calls of fixed numbers, as a benchmark does."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

import mlx.core as mx

from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.snapshot import Snapshot
from pytest_mlx.counting.stand_ins import exportable
from pytest_mlx.counting.tally import tally
from pytest_mlx.counting.trace import LONG_CALL_OPERATIONS, Trace
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.generators import paused_loop_among
from pytest_mlx.measure.state import WeakArrays, by_id, evaluate
from pytest_mlx.measure.workload import FirstCall, Workload

P = ParamSpec("P")
LOOP_WAITS = 8  # a call that waits this often is a loop of steps, as a generation is
# A count intercepts MLX's functions and may turn compiling off, for all threads.
_one_at_a_time = threading.RLock()
cpu_named = os.environ.get("PYTEST_MLX_DEVICE", "").strip().lower() == "cpu"  # or by --mlx-device


def count_work(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Work:
    """Count the work of fn(*args, **kwargs), without evaluating its result.

    Without a GPU, the count is of Metal's graph. State that the function changes ends as after one call.
    If it uses compiled functions, it is called a second time, from the same state, with nothing compiled.
    """
    if not callable(fn):
        raise TypeError(f"count_work needs a function, such as `lambda: a @ b`, not a {type(fn).__name__}")
    workload = Workload(fn, args, kwargs)
    with _one_at_a_time, contextlib.ExitStack() as stack:
        if not (MetalGraph.active or mx.device_count(mx.gpu) or cpu_named):
            stack.enter_context(mx.stream(_own_stream(threading.current_thread())))
            stack.enter_context(MetalGraph().building())
        workload.loop = paused_loop_among(workload.reach().objects)
        return _count_call(workload)[0]


@functools.cache
def _own_stream(thread: threading.Thread) -> mx.Stream:
    """mx.compile keeps a graph for each stream, so this one keeps Metal's apart from the CPU's."""
    return mx.new_stream(mx.cpu)


def count_kernel(run: Callable[[], object]) -> Work:
    """Count a built-in kernel. It has no state, so one call stands for all."""
    with _one_at_a_time:
        return _without_lines(replace(_count_call(Workload(run))[0], repeatable=True))


def count_first_call(workload: Workload) -> tuple[FirstCall, Work]:
    """Call this in place of run_first(). The call cannot be made again, so compiled code has no shapes."""
    with _one_at_a_time:
        trace = Trace(workload, limit=LONG_CALL_OPERATIONS)
        call = trace.run()
    return workload.run_first(call), tally(trace)


def count_workload(workload: Workload, again: bool = True) -> Work:
    """Count a benchmark's third call, and if `again`, its fourth as `later` if that differs.

    The second lists the operations as they are compiled, and those two give shapes with nothing compiled.
    Whatever further calls that takes, the function's state ends as after four, or after five if
    the second traces a compiled function.
    """
    with _one_at_a_time:
        listing = _next_call(workload, shapes=False)
        if listing.has_traced:  # as for state that the first call has made. Does it do so every time?
            listing = _next_call(workload, shapes=False)
        if not again and (work := tally(listing, _next_call(workload, like=listing))).knows("bytes"):
            return work
        if listing.needs_second_call or (listing.lines.called_compiled and not listing.may_communicate):
            work, later = _count_compiled(workload, listing)
        else:
            work = tally(_next_call(workload))
            later = tally(_next_call(workload, lines=False))
    workload.synchronize()
    return replace(work, repeatable=work == later, later=None if work == later else _without_lines(later))


def _count_compiled(workload: Workload, listing: Trace) -> tuple[Work, Work]:
    before = Snapshot([*workload.passed(), workload.setup])
    third = _next_call(workload, like=listing)
    fourth = _next_call(workload, like=listing, lines=False)
    work = tally(listing, third)
    repeats = third.outline() == fourth.outline()
    if (repeats and work.knows("bytes")) or before.obstacle():
        return work, work if repeats else tally(listing, fourth)
    # The second call's listing does not fit these two, so make each again as it is compiled.
    before.restore()
    counts = []
    for _ in range(2):
        workload.prepare("counting")
        work, state = _count_call(workload, listing)
        evaluate(list(state.values()))
        counts.append(work)
    return counts[0], counts[1]


def _next_call(
    workload: Workload, shapes: bool = True, like: Trace | None = None, lines: bool = True
) -> Trace:
    workload.prepare("counting")
    trace = Trace(workload, shapes, like)
    arrays = _run(trace, lines)
    # State outlives this list. A result does not, and is evaluated only if other ranks wait for it.
    state = WeakArrays(by_id(arrays))
    if not trace.may_communicate:
        arrays.clear()
    evaluate(list(state.values()))
    return trace


def _count_call(workload: Workload, earlier: Trace | None = None) -> tuple[Work, WeakArrays]:
    """Return a call's work, and its pending state. A second call, for shapes, starts alike and is undone."""
    before = Snapshot(workload.passed())
    real = Trace(workload)
    state = WeakArrays(by_id(real.run().arrays))
    if earlier and earlier.results() == real.results():
        for index, own in real.steps.items():  # whose memory includes the old state that the snapshot holds
            own.risen_bytes = earlier.steps[index].risen_bytes
    if not real.needs_second_call:
        return tally(real), state
    if obstacle := before.obstacle():
        real.shapeless = f"shapes take a second call, which would {obstacle}"
        return tally(real), state
    after = Snapshot(before.objects)
    try:
        before.restore()
        second = Trace(workload, like=real)
        _run(second)
    finally:
        after.restore()
    return tally(real, second), state


def _run(trace: Trace, lines: bool = True) -> list[mx.array]:
    """Return what the call leaves pending. A call that gives shapes to another has nothing compiled."""
    if trace.like is None:
        return trace.run(lines).arrays
    try:
        with exportable(trace.like.kinds):
            return trace.run(lines).arrays
    except Exception as error:  # the function works as the user calls it, so this is not the user's failure
        trace.stopped = f"a second call, with nothing compiled, raised {error!r:.80}"
        if "Not implemented for View" in str(error):
            trace.stopped = "MLX gives no shapes for a gradient through mx.custom_function"
        return []


def _without_lines(work: Work) -> Work:
    return replace(work, by_line={}, callers={}, feeders={}, advice=())
