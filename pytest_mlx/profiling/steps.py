"""The device's time by line: each evaluation of a call is made in steps, one line's operations at a time."""

import contextlib
import itertools
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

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


@dataclass
class StepTimes:
    """One call's steps, by where they come from. Each time is less that of an empty evaluation."""

    seconds: dict[Origin[Place], list[float]] = field(default_factory=dict)
    operations: Counter[Origin[Place]] = field(default_factory=Counter)
    empty_seconds: float = 0.0  # a whole empty evaluation: a shorter step cannot be timed


def time_steps(workload: Workload) -> StepTimes:
    """Make one call, and time its steps."""
    tracer = LineTracer(Locator(time_steps.__code__))
    stepper = _Stepper(tracer)
    workload.prepare("profiling")
    with tracer.tracing(), observed(stepper):
        output, arrays, _ = workload.call()
        evaluate(arrays, output)
    workload.synchronize()
    return stepper.times


class _Stepper:
    def __init__(self, tracer: LineTracer[Place]) -> None:
        self._tracer, self._lock = tracer, threading.Lock()
        self._on_gpu = mx.default_device().type == mx.gpu
        self._empty: tuple[float, float] | None = None
        self.times = StepTimes()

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
        steps = _split(evaluation.listed, marks, arrays)
        del marks
        while steps:
            origin, operations, results = steps.popleft()
            seconds = self._time(results, operations)
            self.times.seconds.setdefault(origin, []).append(seconds)
            self.times.operations[origin] += operations

    def _time(self, arrays: list[mx.array], operations: int) -> float:
        if self._empty is None:
            one = mx.array([1.0])
            queueing, waiting = zip(*(_run([one + one]) for _ in range(_EMPTY_EVALUATIONS)), strict=True)
            # The lower quartile, since it is taken from the least of a few times.
            self._empty = statistics.quantiles(queueing)[0], statistics.quantiles(waiting)[0]
            self.times.empty_seconds = sum(self._empty)
        queueing_seconds, waiting_seconds = _run(arrays)
        if self._on_gpu and operations < _SHORT_STEP_OPERATIONS:
            return waiting_seconds - self._empty[1]  # in a real call, the GPU is busy while MLX queues
        return queueing_seconds + waiting_seconds - sum(self._empty)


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
