"""Counting a function once, as a test does, or twice, as a benchmark does."""

from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

import mlx.core as mx

from vllm_mlx.measure.arrays import drain, find_arrays
from vllm_mlx.measure.counting.graph import UnreadableError
from vllm_mlx.measure.counting.stand_ins import exportable
from vllm_mlx.measure.counting.state import Snapshot, within_reach
from vllm_mlx.measure.counting.tally import tally
from vllm_mlx.measure.counting.trace import Arrays, Trace, trace
from vllm_mlx.measure.work import Work

P = ParamSpec("P")


def count_work(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Work:
    """Count the work of fn(*args, **kwargs), without evaluating its result.

    State that the function changes ends as after one call. If it uses compiled functions, it is called a
    second time, from the same state, with nothing compiled.
    """
    if not callable(fn):
        raise TypeError(f"count_work needs a function, such as `lambda: a @ b`, not a {type(fn).__name__}")
    roots = [fn, *args, *kwargs.values()]
    unobserved = [mx.eval, mx.async_eval]  # during a call, every name for them leads to a wrapper instead
    missing = set[str]()

    def held() -> list[mx.array]:
        return [one for one in within_reach(roots) if type(one) is mx.array]

    def call() -> list[mx.array]:
        output = drain(fn(*args, **kwargs))
        reached = within_reach(roots)
        if any(one is evaluate for one in reached for evaluate in unobserved):
            missing.add("what is evaluated through a reference to mx.eval in a default, list or partial")
        return [*find_arrays(output), *(one for one in reached if type(one) is mx.array)]

    try:
        before = Snapshot(within_reach(roots))
        real = trace(call, held)
        if not real.needs_second_call:
            return tally(real, None, missing)
        if not before.can_rewind:
            return tally(
                real, Trace(stopped="the shapes, which take a second call that would advance an iterator")
            )
        after = Snapshot([*before.objects, *within_reach(roots)])
        try:
            before.restore()
            return tally(real, _second_call(real, call, held), missing)
        finally:
            after.restore()
    except UnreadableError as error:
        return Work(complete=False, missing=(str(error),))


def count_repeatedly(prepare: Callable[[], None], call: Arrays, held: Arrays) -> Work:
    """Count a function that may be called any number of times, and see whether its count repeats."""

    def once() -> Work:
        prepare()
        real = trace(call, held)
        if not real.needs_second_call:
            return tally(real)
        prepare()
        return tally(real, _second_call(real, call, held))

    work = once()
    repeatable = once() == work if work.complete else None
    mx.eval(held())  # so that no timed call inherits pending work
    return replace(work, repeatable=repeatable)


def _second_call(real: Trace, call: Arrays, held: Arrays) -> Trace:
    try:
        with exportable(real.kinds):
            return trace(call, held)
    except Exception as error:  # the function works as the user calls it, so this is not the user's failure
        return Trace(stopped=f"the shapes, as a second call with nothing compiled raised {error!r:.80}")
