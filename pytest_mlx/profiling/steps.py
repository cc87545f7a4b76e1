"""The device's time by line: each evaluation of a call is made in steps, one line's operations at a time."""

import contextlib
import itertools
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from pytest_mlx.counting.evaluations import observed
from pytest_mlx.counting.lines import LineTracer, Mark, Origin, needed_by
from pytest_mlx.measure.graph import Graph, Node
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.workload import Workload
from pytest_mlx.profiling.stacks import Locator, Place

_EMPTY_EVALUATIONS = 31
# MLX hands a GPU its work in batches of 20 operations or more, so a shorter step starts once it is queued.
_SHORT_STEP_OPERATIONS = 20


class Step(NamedTuple):
    """Its times are less those of an empty evaluation, so a very short one may be negative."""

    origin: Origin[Place]
    operations: int
    evaluation: int  # the index of the one that it is part of
    queueing_seconds: float  # before the device starts on it
    running_seconds: float


def time_steps(workload: Workload) -> tuple[list[Step], float]:
    """Make one call. Return its steps, and the seconds of an empty evaluation."""
    tracer = LineTracer(Locator(time_steps.__code__))
    workload.prepare("profiling")
    stepper = _Stepper(tracer)
    with tracer.tracing(), observed(stepper):
        output, arrays, _ = workload.call()
        evaluate(arrays, output)
    workload.synchronize()
    return stepper.steps, sum(stepper.empty)


def fastest_steps(calls: Sequence[list[Step]]) -> list[Step]:
    """Return each step at its fastest, among the calls that took the same steps as the last."""
    alike = [call for call in calls if [step[:3] for step in call] == [step[:3] for step in calls[-1]]]
    return [
        min(tries, key=lambda step: step.queueing_seconds + step.running_seconds)
        for tries in zip(*alike, strict=True)
    ]


def added_seconds(steps: Sequence[Step]) -> Iterator[float]:
    """Yield what each step adds to a real evaluation, in which MLX queues it while earlier ones run."""
    for _, group in itertools.groupby(steps, lambda step: step.evaluation):
        queued = ended = 0.0
        for step in group:
            queued += step.queueing_seconds
            added = max(0.0, queued - ended) + step.running_seconds
            ended += added
            yield added


class _Stepper:
    def __init__(self, tracer: LineTracer[Place]) -> None:
        self._tracer, self._lock, self._evaluations = tracer, threading.Lock(), itertools.count()
        self._on_gpu = mx.default_device().type == mx.gpu
        self.steps: list[Step] = []
        one = mx.array([1.0])
        tries = [_run([one + one]) for _ in range(_EMPTY_EVALUATIONS)]
        # The lower quartiles, since they are taken from the fastest of a few tries.
        self.empty = [statistics.quantiles(seconds)[0] for seconds in zip(*tries, strict=True)]

    @contextlib.contextmanager
    def __call__(self, arrays: list[mx.array], waits: bool) -> Iterator[None]:
        with self._lock, self._tracer.paused():
            try:
                self._evaluate(arrays)
            except (RuntimeError, ValueError):  # as inside mx.grad; the evaluation itself raises what is real
                self._tracer.stop()
        yield

    def _evaluate(self, arrays: list[mx.array]) -> None:
        if not self._tracer.is_active:
            return
        evaluation, marks = self._tracer.read(arrays)
        steps, index = _split(evaluation.listed, marks, arrays), next(self._evaluations)
        del marks
        while steps:
            origin, operations, results = steps.popleft()
            queueing, running = (
                spent - empty for spent, empty in zip(_run(results), self.empty, strict=True)
            )
            if not self._on_gpu or operations >= _SHORT_STEP_OPERATIONS:
                queueing, running = 0.0, queueing + running  # the device started at once
            self.steps.append(Step(origin, operations, index, queueing, running))


def _run(arrays: list[mx.array]) -> tuple[float, float]:
    """Return the seconds to queue the arrays' operations, and then to wait for them."""
    start = time.perf_counter()
    mx.async_eval(*arrays)
    queued = time.perf_counter()
    mx.eval(*arrays)
    return queued - start, time.perf_counter() - queued


def _split(
    listed: Graph, marks: list[tuple[str, Mark[Place]]], roots: list[mx.array]
) -> deque[tuple[Origin[Place], int, list[mx.array]]]:
    """Return each step's origin, its number of operations, and the arrays that later steps need of it."""
    uses = Counter([*listed.roots, *(name for node in listed.nodes for name in node.inputs)])
    steps = deque[tuple[Origin[Place], int, list[mx.array]]]()
    done: set[Node] = set()
    for origin, group in itertools.groupby(marks, lambda named: listed.producers[named[0]].origin):
        arrays = {name: mark.array for name, mark in group}
        if nodes := needed_by(listed, arrays, done):
            # MLX cannot reuse the buffer of an array that we hold, so those used only within the step go.
            inside = Counter(name for node in nodes for name in node.inputs)
            steps.append((origin, len(nodes), [arrays[name] for name in arrays if uses[name] > inside[name]]))
    rest = [node for node in listed.nodes if node not in done]
    if rest and all(node.origin for node in rest):
        steps.append((rest[-1].origin, len(rest), roots))
    return steps
