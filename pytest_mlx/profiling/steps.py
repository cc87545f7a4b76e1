"""The device's time by line: each evaluation of a call is made in steps, one line's operations at a time."""

import contextlib
import itertools
import re
import statistics
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import mlx.core as mx
from mlx.nn.layers.base import Module

from pytest_mlx.counting.lines import LineTracer, Mark, Origin, needed_by
from pytest_mlx.counting.work import Site
from pytest_mlx.measure.graph import Graph, Node
from pytest_mlx.measure.intercept import observed
from pytest_mlx.measure.reach import find_arrays
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.workload import Workload, now

_EMPTY_EVALUATIONS = 31
# A loop repeats itself, so only its first operations are timed.
_LOOP_EVALUATIONS, _OPERATIONS_OF_A_LOOP = 8, 6_000
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
# MLX hands a GPU its work in batches of 20 operations or more, so a shorter step starts once it is queued.
_SHORT_STEP_OPERATIONS = 20


class Step(NamedTuple):
    """Its times are less those of an empty evaluation, so a very short one may be negative."""

    origin: Origin
    operations: int
    evaluation: int  # the index of the one that it is part of
    queueing_seconds: float  # before the device starts on it
    running_seconds: float


def time_steps(workload: Workload) -> tuple[list[Step], float]:
    """Make one call. Return its steps, and the seconds of an empty evaluation."""
    tracer = LineTracer(_ModuleFinder())
    workload.prepare("profiling")
    stepper = _Stepper(tracer)
    with tracer.tracing(), observed(stepper):
        call = workload.call()
        evaluate(call.arrays, call.output)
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
    def __init__(self, tracer: LineTracer) -> None:
        self._tracer, self._lock, self._evaluations = tracer, threading.Lock(), itertools.count()
        self._on_gpu = mx.default_device().type == mx.gpu
        self.steps: list[Step] = []
        self._operations = 0
        one = mx.array([1.0])
        tries = [_run([one + one]) for _ in range(_EMPTY_EVALUATIONS)]
        # The lower quartiles, since they are taken from the fastest of a few tries.
        self.empty = [statistics.quantiles(seconds)[0] for seconds in zip(*tries, strict=True)]

    @contextlib.contextmanager
    def __call__(self, arrays: list[mx.array], waits: bool) -> Iterator[None]:
        with self._lock:
            try:
                self._evaluate(arrays)
            except (RuntimeError, ValueError):  # as inside mx.grad; the evaluation itself raises what is real
                self._tracer.stop()
        yield

    def _evaluate(self, arrays: list[mx.array]) -> None:
        if not self._tracer.is_active:
            return
        listed, marks = self._tracer.read(arrays)
        steps, index = _split(listed, marks, arrays), next(self._evaluations)
        del marks
        self._operations += len(listed.nodes) + 1
        if index + 1 >= _LOOP_EVALUATIONS and self._operations >= _OPERATIONS_OF_A_LOOP:
            self._tracer.stop()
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
    start = now()
    mx.async_eval(*arrays)
    queued = now()
    mx.eval(*arrays)
    return queued - start, now() - queued


def _split(
    listed: Graph, marks: list[tuple[str, Mark]], roots: list[mx.array]
) -> deque[tuple[Origin, int, list[mx.array]]]:
    """Return each step's origin, its number of operations, and the arrays that later steps need of it."""
    uses = Counter([*listed.roots, *(name for node in listed.nodes for name in node.inputs)])
    steps = deque[tuple[Origin, int, list[mx.array]]]()
    done: set[Node] = set()
    for origin, group in itertools.groupby(marks, lambda named: listed.producers[named[0]].origin):
        arrays = {name: mark.array for name, mark in group}
        if nodes := needed_by(listed, arrays, done):
            # MLX cannot reuse the buffer of an array that we hold, so those used only within the step go.
            inside = Counter(name for node in nodes for name in node.inputs)
            steps.append((origin, len(nodes), [arrays[name] for name in arrays if uses[name] > inside[name]]))
    rest = [node for node in listed.nodes if node not in done]
    if rest:
        steps.append((rest[-1].origin, len(rest), roots))
    return steps


class _ModuleFinder:
    """Names the nn.Module that is running, by a path like "layers.*.mlp": repeated layers are one."""

    def __init__(self) -> None:
        self._is_module_method: dict[CodeType, bool] = {}
        self._paths: dict[int, tuple[Module, dict[int, str]]] = {}  # by root, held to keep its id

    def __call__(self) -> str:
        modules: list[Module] = []
        frame: FrameType | None = sys._getframe()
        while frame and (code := frame.f_code) is not time_steps.__code__:
            # Before Python 3.13, reading f_locals makes the frame hold its arrays longer. So read few.
            if self._is_module_method.get(code, code.co_varnames[:1] == ("self",)):
                owner = frame.f_locals.get("self")
                self._is_module_method[code] = isinstance(owner, Module)
                if isinstance(owner, Module):
                    modules.append(owner)
            frame = frame.f_back
        if not modules:
            return ""
        module, root = modules[0], modules[-1]
        if id(root) not in self._paths:
            self._paths[id(root)] = (
                root,
                {id(part): _INDEX.sub("*", name) for name, part in root.named_modules()},
            )
        return self._paths[id(root)][1].get(id(module)) or type(module).__name__


def find_unread_state(workload: Workload) -> list[Site]:
    """Return the lines whose arrays a call keeps, and which the next call neither evaluates nor drops.

    A benchmark evaluates such state. In a user's loop, its graph grows with each call.
    """
    tracer, evaluations = LineTracer(), itertools.count()

    @contextlib.contextmanager
    def reading(arrays: list[mx.array], waits: bool) -> Iterator[None]:
        tracer.read(arrays)
        if next(evaluations) * len(tracer.marks) > _OPERATIONS_OF_A_LOOP**2:  # each reads all the marks
            tracer.stop()
        yield

    def call() -> list[mx.array]:
        tracer.is_active = False  # what `setup` makes is no state
        workload.prepare("profiling")
        tracer.is_active = True
        output, arrays, _, _ = workload.call()
        mx.eval(find_arrays(output))
        return arrays

    with tracer.tracing(), observed(reading):
        call()
        kept = {id(mark): mark for mark in tracer.marks if mark.original() is not None}
        arrays = call()
        unread = [mark for mark in tracer.marks if id(mark) in kept]
    evaluate([*arrays, *(mark.array for mark in unread)])
    return list(dict.fromkeys(mark.origin.sites[0] for mark in unread))
