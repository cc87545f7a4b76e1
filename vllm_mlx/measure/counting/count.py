"""Counting a function once, as a test does, or twice, as a benchmark does."""

from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

import mlx.core as mx

from vllm_mlx.measure.arrays import drain, find_arrays
from vllm_mlx.measure.counting.snapshot import Snapshot
from vllm_mlx.measure.counting.stand_ins import exportable
from vllm_mlx.measure.counting.tally import tally
from vllm_mlx.measure.counting.trace import Arrays, Trace, trace
from vllm_mlx.measure.state import Search
from vllm_mlx.measure.work import Work
from vllm_mlx.measure.workload import Workload

P = ParamSpec("P")
# By id: during a count, every name for them leads to a wrapper instead.
_UNOBSERVED = frozenset({id(mx.eval), id(mx.async_eval)})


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

    before = Snapshot([fn, *passed])
    real = trace(call, held)
    if not real.needs_second_call:
        return tally(real, None, missing)
    if not before.can_rewind:
        return tally(
            real, Trace(stopped="the shapes, which take a second call that would advance an iterator")
        )
    after = Snapshot(before.objects)
    try:
        before.restore()
        return tally(real, _second_call(real, call, held), missing)
    finally:
        after.restore()


def count_workload(workload: Workload) -> Work:
    """Count a benchmark's call, after its first one, and see whether the count repeats."""
    missing = set[str]()

    def call() -> list[mx.array]:
        return [*workload.lazy_call(), *_state(workload.search(), missing)]

    def once() -> Work:
        workload.prepare()
        real, second = trace(call, workload.inputs), None
        workload.watch_state()
        if real.needs_second_call:
            workload.prepare()
            second = _second_call(real, call, workload.inputs)
            workload.watch_state()
        return tally(real, second, missing)

    work = once()
    repeatable = once() == work if work.complete else None
    workload.synchronize()
    return replace(work, repeatable=repeatable)


def count_kernel(run: Callable[[], object]) -> Work:
    """Count a built-in kernel. It has no state, so one call stands for all."""

    def call() -> list[mx.array]:
        return find_arrays(run())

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
