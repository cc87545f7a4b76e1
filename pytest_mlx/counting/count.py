"""Counting a function once, as a test does, or twice, as a benchmark does."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

import mlx.core as mx

from pytest_mlx.counting.snapshot import Snapshot
from pytest_mlx.counting.stand_ins import exportable
from pytest_mlx.counting.tally import tally
from pytest_mlx.counting.trace import Arrays, Trace, trace
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.arrays import drain, find_arrays
from pytest_mlx.measure.state import Search
from pytest_mlx.measure.workload import Workload

P = ParamSpec("P")
# By id: during a count, every name for them leads to a wrapper instead.
_UNOBSERVED = frozenset({id(mx.eval), id(mx.async_eval)})
_one_at_a_time = (
    threading.RLock()
)  # a count wraps MLX's functions and may turn compiling off, for all threads


def count_work(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Work:
    """Count the work of fn(*args, **kwargs), without evaluating its result.

    State that the function changes ends as after one call. If it uses compiled functions, it is called a
    second time, from the same state, with nothing compiled.
    """
    if not callable(fn):
        raise TypeError(f"count_work needs a function, such as `lambda: a @ b`, not a {type(fn).__name__}")
    passed = [*args, *kwargs.values()]
    missing = set[str]()

    def held() -> list[mx.array]:
        return Search(passed, fn).arrays()

    def call() -> list[mx.array]:
        output = drain(fn(*args, **kwargs))
        return [*find_arrays(output), *_state(Search(passed, fn), missing)]

    with _one_at_a_time:
        before = Snapshot([fn, *passed])
        can_rewind, checksums = before.can_rewind, before.checksums()  # the call may close a file
        real = trace(call, held)
        if not real.needs_second_call:
            return tally(real, None, missing)
        if not can_rewind:
            stopped = "the shapes, which take a second call that would advance an iterator, queue or file"
            return tally(real, Trace(stopped=stopped), missing)
        if before.checksums() != checksums:
            stopped = "the shapes, which take a second call that would write to a large NumPy array again"
            return tally(real, Trace(stopped=stopped), missing)
        after = Snapshot(before.objects)
        try:
            before.restore()
            return tally(real, _second_call(real, call, held), missing)
        finally:
            after.restore()


def count_workload(workload: Workload) -> Work:
    """Count a benchmark's call, after its first one, and see whether the count repeats."""
    missing = set[str]()
    outputs: list[mx.array] = []

    def call() -> list[mx.array]:
        outputs[:] = workload.lazy_call()
        return [*outputs, *_state(workload.search(), missing)]

    def traced(real: Trace | None = None) -> Trace:
        workload.prepare()
        found = _second_call(real, call, workload.inputs) if real else trace(call, workload.inputs)
        if found.may_communicate:
            mx.eval(outputs)  # other ranks wait for it
        outputs.clear()
        workload.watch_state()
        return found

    def shapes_for(real: Trace) -> Trace | None:
        return traced(real) if real.needs_second_call else None

    with _one_at_a_time:
        real = traced()
        work = tally(real, shapes_for(real), missing)
        if work.complete:
            shapes = shapes_for(real)  # straight after the last, or two batches used in turn would agree
            work = replace(work, repeatable=tally(traced(), shapes, missing) == work)
    workload.synchronize()
    return work


def count_kernel(run: Callable[[], object]) -> Work:
    """Count a built-in kernel. It has no state, so one call stands for all."""

    def call() -> list[mx.array]:
        return find_arrays(run())

    with _one_at_a_time:
        real = trace(call, list)
        second = _second_call(real, call, list) if real.needs_second_call else None
    return replace(tally(real, second), repeatable=True)


def _state(search: Search, missing: set[str]) -> list[mx.array]:
    if not _UNOBSERVED.isdisjoint(map(id, search.objects)):
        missing.add("what is evaluated through a reference to mx.eval in a default, list or partial")
    return search.arrays()


def _second_call(real: Trace, call: Arrays, held: Arrays) -> Trace:
    try:
        with exportable(real.kinds):
            return trace(call, held)
    except Exception as error:  # the function works as the user calls it, so this is not the user's failure
        return Trace(stopped=f"the shapes, as a second call with nothing compiled raised {error!r:.80}")
