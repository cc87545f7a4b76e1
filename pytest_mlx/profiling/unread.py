"""State that no output reads. A benchmark evaluates it; in a user's loop, its graph grows with each call."""

import contextlib
from collections.abc import Iterator

import mlx.core as mx

from pytest_mlx.counting.evaluations import observed
from pytest_mlx.counting.lines import LineTracer
from pytest_mlx.counting.sites import find_site
from pytest_mlx.counting.work import Site
from pytest_mlx.measure.reach import find_arrays
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.workload import Workload


def find_unread_state(workload: Workload) -> list[Site]:
    """Return the lines whose arrays a call keeps, and which the next call neither evaluates nor drops."""
    tracer = LineTracer(find_site)

    @contextlib.contextmanager
    def reading(arrays: list[mx.array], waits: bool) -> Iterator[None]:
        if tracer.is_active:
            with tracer.paused():
                tracer.read(arrays)
        yield

    def call() -> list[mx.array]:
        with tracer.paused():
            workload.prepare("profiling")
        output, arrays, _ = workload.call()
        mx.eval(find_arrays(output))
        return arrays

    with tracer.tracing(), observed(reading):
        call()
        kept = {id(mark): mark for mark in tracer.marks if mark.original() is not None}
        arrays = call()
        unread = [mark for mark in tracer.marks if id(mark) in kept]
    evaluate([*arrays, *(mark.array for mark in unread)])
    return list(dict.fromkeys(mark.origin.place for mark in unread))
