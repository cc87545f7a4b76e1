"""Profiling a benchmark, after it has been timed.

For the device's time by line, each evaluation of a call is made in steps, one line's operations at a time.
"""

import contextlib
import functools
import itertools
import re
import statistics
import sys
import threading
import timeit
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.base import Module

from pytest_mlx.counting.lines import LineTracer, Mark, Origin
from pytest_mlx.counting.work import METAL, Site, Work
from pytest_mlx.measure.graph import Graph, Node, UnreadableError
from pytest_mlx.measure.intercept import intercepted, observed
from pytest_mlx.measure.reach import find_arrays
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.stopping import rounded
from pytest_mlx.measure.workload import Workload, now
from pytest_mlx.profiling.functions import EvaluationClock, profile_functions, repeated
from pytest_mlx.profiling.parts import count_parts
from pytest_mlx.profiling.profile import Profile, Stack

_BEYOND_DISPATCH = 10
_LEAST_CALLS, _SECONDS = 3, 1.0  # for each of the measurements
_EMPTY_EVALUATIONS = 31
# A loop repeats itself, so only its first operations are timed.
_LOOP_EVALUATIONS, _OPERATIONS_OF_A_LOOP = 8, 6_000
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
# MLX hands a GPU its work in batches of 20 operations or more, so a shorter step starts once it is queued.
_SHORT_STEP_OPERATIONS = 20


def profile_workload(workload: Workload, operations: int, dispatch_seconds: float) -> Profile:
    """A call has this many `operations`, and dispatching them and its waits would take `dispatch_seconds`."""
    host, evaluating = min(repeated(_split_call, workload, _LEAST_CALLS, _SECONDS), key=sum)
    # cProfile slows the call, so only its proportions are used.
    functions, python, building = profile_functions(workload)
    scale = host / (python + building or 1)
    building *= scale
    try:
        calls, empties = zip(*repeated(_time_steps, workload, _LEAST_CALLS, _SECONDS), strict=True)
        unread = find_unread_state(workload)
    except UnreadableError:
        calls, empties, unread = ([],), (0.0,), []

    steps = _fastest_steps(calls)
    counts, seconds = Counter[Origin](), defaultdict[Origin, float](float)
    for step, added in zip(steps, added_seconds(steps), strict=True):
        counts[step.origin] += step.operations
        seconds[step.origin] += added
    # An empty evaluation's noise is in each step, so a shorter one cannot be timed.
    long_steps = [step for step in steps if step.running_seconds > min(empties)]
    timed = {step.origin: rounded(max(0.0, seconds[step.origin])) for step in long_steps}
    covered = min(1.0, counts.total() / operations) if operations else 1.0
    # On a busy machine the steps may explain little of a call, though they far exceed its dispatch.
    least_running = covered * min(evaluating / 2, _BEYOND_DISPATCH * dispatch_seconds)
    dispatch_bound = bool(steps) and (
        dispatch_seconds > (building + evaluating) / 2
        or sum(step.running_seconds for step in long_steps) < least_running
    )
    untimed = max(0.0, sum(seconds.values()) - sum(timed.values()))
    if dispatch_bound:
        timed, untimed = {}, 0.0
    parts, undivided = {}, ""
    try:
        if any(origin.role for origin in counts):
            parts = count_parts(workload, _ModuleFinder())
    except UnreadableError as error:
        undivided = str(error)
    except Exception as error:  # the function works as the user calls it, so this is not the user's failure
        undivided = f"a call with nothing compiled raised {error!r:.80}"
    frames: dict[Site, int] = {}
    stack = functools.partial(_stack, frames)
    stacks = []
    for origin, count in counts.items():
        own = parts.get(origin, {})
        inner = [stack(one, work.calls, seconds=None, counted=work) for one, work in own.items()]
        if own.keys() <= {origin, origin._replace(role="")}:  # as of nn.gelu, which has no lines of its own
            inner = []
        stacks.append(stack(origin, count, seconds=timed.get(origin), parts=tuple(inner)))
    unread_state = tuple(frames.setdefault(site, len(frames)) for site in unread)
    return Profile(
        python_seconds=rounded(python * scale if python + building else host),
        building_seconds=rounded(building),
        evaluating_seconds=rounded(evaluating),
        functions=tuple(one._replace(seconds=rounded(one.seconds * scale)) for one in functions or ()),
        frames=tuple(frames),
        stacks=tuple(stacks),
        covered=rounded(covered),
        untimed_seconds=rounded(untimed),
        dispatch_bound=dispatch_bound,
        unread_state=unread_state,
        undivided=undivided,
    )


def estimate_profile(workload: Workload, work: Work) -> Profile:
    """Divide an estimated time among the lines, by their counted cost."""
    weights, finder, frames, undivided = work.weights or METAL, _ModuleFinder(), dict[Site, int](), ""
    try:
        parts = count_parts(workload, finder, taps=any(line.backward for line in work.by_line.values()))
    except Exception as error:  # as in profile_workload
        parts, undivided = count_parts(workload, finder, taps=False), f"{error!s:.80}"
    pieces = [piece for own in parts.values() for piece in own.items()]
    seconds = weights.of_calls(work)
    scale = seconds / sum(weights.of_operation(counted) for _, counted in pieces) if pieces else 0
    stacks = [
        _stack(frames, origin, one.calls, seconds=scale * weights.of_operation(one), counted=one)
        for origin, one in pieces
    ]
    return Profile(0, 0, seconds, (), tuple(frames), tuple(stacks), undivided=undivided, is_estimate=True)


def _stack(frames: dict[Site, int], origin: Origin, operations: int, **more: Any) -> Stack:
    indices = tuple(frames.setdefault(site, len(frames)) for site in reversed(origin.sites))
    return Stack(indices, origin.module, operations, role=origin.role.replace("traced", ""), **more)


def _split_call(workload: Workload) -> tuple[float, float]:
    """Return one call's seconds outside evaluations, and inside them."""
    clock, calls = EvaluationClock(), 0

    def counting(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        return call(function, args, kwargs)

    plain = _seconds_of_a_call_into_mlx()
    with intercepted(counting), observed(clock):
        call = workload.call()
        intercepting = calls * (_seconds_of_a_call_into_mlx() - plain)
    start = now()
    evaluate(call.arrays, call.output)
    afterwards = now() - start
    host = call.seconds - clock.seconds
    return max(host - intercepting, host / 10), clock.seconds + afterwards


def _seconds_of_a_call_into_mlx() -> float:
    return min(timeit.repeat(mx.default_device, timer=now, number=20)) / 20


class Step(NamedTuple):
    """Its times are less those of an empty evaluation, so a very short one may be negative."""

    origin: Origin
    operations: int
    evaluation: int  # the index of the one that it is part of
    queueing_seconds: float  # before the device starts on it
    running_seconds: float


def _time_steps(workload: Workload) -> tuple[list[Step], float]:
    """Make one call. Return its steps, and the seconds of an empty evaluation."""
    tracer, lock, steps = LineTracer(_ModuleFinder()), threading.Lock(), list[Step]()
    sizes: list[int] = []  # of the evaluations so far
    on_gpu, one = mx.default_device().type == mx.gpu, mx.array([1.0])
    tries = [_run([one + one]) for _ in range(_EMPTY_EVALUATIONS)]
    # The lower quartiles, since they are taken from the fastest of a few tries.
    empty_queueing, empty_running = (statistics.quantiles(seconds)[0] for seconds in zip(*tries, strict=True))

    def evaluate_in_steps(arrays: list[mx.array]) -> None:
        parts, index = _split(*tracer.read(arrays), arrays), len(sizes)
        sizes.append(1 + sum(operations for _, operations, _ in parts))
        if len(sizes) >= _LOOP_EVALUATIONS and sum(sizes) >= _OPERATIONS_OF_A_LOOP:
            tracer.stop()
        while parts:
            origin, operations, results = parts.popleft()
            queueing, running = _run(results)
            queueing, running = queueing - empty_queueing, running - empty_running
            if not on_gpu or operations >= _SHORT_STEP_OPERATIONS:
                queueing, running = 0.0, queueing + running  # the device started at once
            steps.append(Step(origin, operations, index, queueing, running))

    @contextlib.contextmanager
    def evaluating(arrays: list[mx.array], waits: bool) -> Iterator[None]:
        with lock:
            try:
                if tracer.is_active:
                    evaluate_in_steps(arrays)
            except (RuntimeError, ValueError):  # as inside mx.grad; the evaluation itself raises what is real
                tracer.stop()
        yield

    with tracer.tracing(), observed(evaluating):
        call = workload.call()
        evaluate(call.arrays, call.output)
    return steps, empty_queueing + empty_running


def _fastest_steps(calls: Sequence[list[Step]]) -> list[Step]:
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
        if nodes := listed.needed_by(arrays, done):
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
        while frame and (code := frame.f_code) is not Workload.invoke.__code__:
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


def find_unread_state(workload: Workload, whole_lines: bool = False) -> list[Site]:
    """Return the lines whose arrays a call keeps, and which the next call neither evaluates nor drops.

    A benchmark evaluates such state. In a user's loop, its graph grows with each call.
    `whole_lines` leaves out a line of which an output needs any part, such as an optimizer's update.
    """
    tracer, evaluations, needed = LineTracer(), itertools.count(), set[str]()

    @contextlib.contextmanager
    def reading(arrays: list[mx.array], waits: bool) -> Iterator[None]:
        listed, _ = tracer.read(arrays)
        needed.update(node.origin.line for node in listed.nodes if whole_lines)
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
    if whole_lines and not needed:  # with no output, the state is what the call is for
        return []
    return list(dict.fromkeys(mark.origin.sites[0] for mark in unread if mark.origin.line not in needed))
