"""Counting a function once, as a test does, or until it is seen to repeat, as a benchmark does."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

import mlx.core as mx

from pytest_mlx.counting.snapshot import Snapshot
from pytest_mlx.counting.stand_ins import exportable
from pytest_mlx.counting.tally import tally
from pytest_mlx.counting.trace import MAX_OPERATIONS, Trace, trace
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.event_loop import paused_loop_among
from pytest_mlx.measure.generators import drain
from pytest_mlx.measure.graph import UnreadableError, pending_arrays
from pytest_mlx.measure.reach import Reach, find_arrays
from pytest_mlx.measure.state import distinct, evaluate, new_arrays
from pytest_mlx.measure.workload import Workload

P = ParamSpec("P")
LOOP_WAITS = 8  # a call that waits this often is a loop of steps, as a generation is
_MAX_OPERATIONS_OF_A_LOOP = 20_000  # its operations are so short that their shapes take far longer than they
# By id: during a count, every name for them leads to a wrapper instead.
_UNOBSERVED = frozenset({id(mx.eval), id(mx.async_eval)})
# A count wraps MLX's functions and may turn compiling off, for all threads.
_one_at_a_time = threading.RLock()


def count_work(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Work:
    """Count the work of fn(*args, **kwargs), without evaluating its result.

    State that the function changes ends as after one call. If it uses compiled functions, it is called a
    second time, from the same state, with nothing compiled.
    """
    if not callable(fn):
        raise TypeError(f"count_work needs a function, such as `lambda: a @ b`, not a {type(fn).__name__}")
    passed = [*args, *kwargs.values(), fn]
    unseen = set[str]()

    def call() -> list[mx.array]:
        with new_arrays() as made:
            output = drain(fn(*args, **kwargs), loop)
        reach = Reach(passed)
        unseen.update(_hidden_evaluations(reach))
        return distinct(find_arrays(output), pending_arrays(reach.arrays() + made))

    def traced() -> Trace:
        return trace(call, lambda: Reach(passed).arrays(), lines=True)

    with _one_at_a_time:
        before = Snapshot(passed)
        loop = paused_loop_among(before.objects)
        obstacle, checksums = before.used_up(), before.checksums()  # the call may close a file
        real = traced()
        if not real.needs_second_call:
            return tally(real, None, unseen)
        if before.checksums() != checksums:
            obstacle = obstacle or "write to a large NumPy array again"
        if obstacle:
            return tally(real, Trace(stopped=f"shapes take a second call, which would {obstacle}"), unseen)
        after = Snapshot(before.objects)
        try:
            before.restore()
            return tally(real, _uncompiled(real, traced), unseen)
        finally:
            after.restore()


def count_workload(workload: Workload) -> Work:
    """Count a benchmark's call, after its first one, and see whether the count repeats.

    One call lists the operations. Unless they are too many, the next gives the shapes. A last one checks.
    """
    unseen = set[str]()
    with _one_at_a_time:
        real = _trace_workload(workload, unseen, shapes=False, lines=True)
        if real.waits >= LOOP_WAITS:
            real.limit(_MAX_OPERATIONS_OF_A_LOOP)

        def with_shapes(lines: bool, uncompiled: bool = real.needs_second_call) -> Work:
            traced = functools.partial(_trace_workload, workload, unseen, lines=lines)
            if uncompiled:
                return tally(real if lines else replace(real, lines=[]), _uncompiled(real, traced), unseen)
            return tally(traced(), None, unseen)

        work = tally(real, None, unseen) if real.stopped or real.shapeless else with_shapes(lines=True)
        if work.knows("bytes"):
            same = with_shapes(lines=False) == work
            # A compiled function in which nothing is fused has given its shapes, but not its lines.
            if same and real.called_compiled and not (real.needs_second_call or real.may_communicate):
                work = inside if (inside := with_shapes(lines=True, uncompiled=True)) == work else work
            work = replace(work, repeatable=same and real.kinds.total() == work.operations)
        elif work.knows("operations"):
            again = _trace_workload(workload, unseen, shapes=False, limit=0)
            same = again.kinds == real.kinds and again.waits == real.waits
            work = replace(work, repeatable=same and real.kinds.total() == work.operations)
    workload.synchronize()
    return work


def count_kernel(run: Callable[[], object]) -> Work:
    """Count a built-in kernel. It has no state, so one call stands for all."""

    def traced() -> Trace:
        return trace(lambda: find_arrays(run()), list)

    with _one_at_a_time:
        real = traced()
        second = _uncompiled(real, traced) if real.needs_second_call else None
    return replace(tally(real, second), repeatable=True)


def _trace_workload(
    workload: Workload,
    unseen: set[str],
    shapes: bool = True,
    limit: int = MAX_OPERATIONS,
    lines: bool = False,
) -> Trace:
    workload.prepare("counting")
    inputs = [weakref.ref(one) for one in workload.reach().arrays()]
    pending: list[mx.array] = []

    def call() -> list[mx.array]:
        pending[:] = workload.lazy_call()[1]
        unseen.update(_hidden_evaluations(workload.reach()))
        return pending

    found = trace(call, lambda: _alive(inputs), shapes, limit, lines)
    # State outlives this list. A result does not, and is evaluated only if other ranks wait for it.
    references = [weakref.ref(one) for one in pending]
    if not found.may_communicate:
        pending.clear()
    evaluate(_alive(references))
    return found


def _alive(references: list[weakref.ref[mx.array]]) -> list[mx.array]:
    return [array for reference in references if (array := reference()) is not None]


def _hidden_evaluations(reach: Reach) -> list[str]:
    hidden = not _UNOBSERVED.isdisjoint(map(id, reach.objects))
    return ["the function has mx.eval in a default, list or partial, where it is not seen"] if hidden else []


def _uncompiled(real: Trace, traced: Callable[[], Trace]) -> Trace:
    try:
        with exportable(real.kinds):
            return traced()
    except UnreadableError as error:
        return Trace(stopped=str(error))
    except Exception as error:  # the function works as the user calls it, so this is not the user's failure
        return Trace(stopped=f"a second call, with nothing compiled, raised {error!r:.80}")
