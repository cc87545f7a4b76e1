"""One call's graphs: one for each evaluation inside it, and one for what it leaves pending.

Every evaluation's operations are counted. Lines and shapes take far longer to read, so of a long call they
are read for a sample. Evaluations that have the same operations and come from one line are one kind of step,
and each kind is sampled from its first step to its last.
"""

import contextlib
import copy
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import mlx.core as mx

from pytest_mlx.counting.costs import UPDATES
from pytest_mlx.counting.lines import Lifetime, LineTracer
from pytest_mlx.counting.shapes import export
from pytest_mlx.counting.stand_ins import NEEDED_FOR
from pytest_mlx.counting.work import VIEWS
from pytest_mlx.measure.graph import (
    COLLECTIVES,
    Graph,
    Listing,
    UnreadableError,
    computed_arrays,
    dtype_name,
    pending_arrays,
)
from pytest_mlx.measure.intercept import OlderThreads, can_intercept, observed
from pytest_mlx.measure.state import WeakArrays, by_id, evaluate
from pytest_mlx.measure.workload import Call, Workload, now

__tracebackhide__ = True
LONG_CALL_OPERATIONS = 10_000  # a call is sampled if the one before it had more
MAX_OPERATIONS = 200_000  # of one evaluation, for shapes
_UNSAMPLED_OPERATIONS = 50_000  # with no call to go by, the sample starts after these
_OPERATIONS_OF_AN_EVALUATION = 32  # reading one takes as long as so many, however few it has
_LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLED_OPERATIONS = 4, 64, 4096  # of each kind of step
# A larger input that is still pending stays so, and a model can be counted without making its weights.
_MAX_EVALUATED_INPUT_BYTES = 64 * 2**20


@dataclass
class Step:
    """An evaluation in the sample."""

    listed: Graph
    # By name: the arrays that the function holds, and the types of those that it made.
    held: dict[str, Lifetime]
    dtypes: dict[str, str]
    exported: Graph | str = "shapes were not asked for"  # or why there is none


class Trace:
    """Makes one call of a workload, and reads its graphs."""

    def __init__(
        self, workload: Workload, shapes: bool = True, like: "Trace | None" = None, limit: int | None = None
    ) -> None:
        """The sample is that of `like`, if given. Lines and shapes end after `limit` operations."""
        self.lines = LineTracer()
        self.steps: dict[int, Step] = {}  # by the evaluation's index
        self.alike = defaultdict[Hashable, list[int]](list)  # the indices of each kind of step
        self.evaluations = 0
        self.kinds = Counter[str]()
        self.waits = Counter[str]()  # by line
        self.stopped: str | None = None  # why some operations were not seen
        self.shapeless: str | None = None  # why some that were seen have no shapes
        self._workload, self._shapes, self.like, self._limit = workload, shapes, like, limit
        self._next_sample = Counter[Hashable]()
        self._size = self._varied_operations = 0
        self._queued = False
        self._lock, self._older = threading.Lock(), OlderThreads()
        inputs = workload.reach().arrays()
        self._inputs, self._given = WeakArrays(by_id(inputs)), _pending_inputs(inputs)

    @property
    def may_communicate(self) -> bool:
        return self.stopped is not None or not COLLECTIVES.isdisjoint(self.kinds)

    @property
    def needs_second_call(self) -> bool:
        return not (self.may_communicate or self.shapeless or NEEDED_FOR.isdisjoint(self.kinds))

    def run(self, lines: bool = True) -> Call:
        if not can_intercept():
            self.stopped = "calls into MLX cannot be intercepted in this Python"
        with contextlib.ExitStack() as stack:
            if lines:
                stack.enter_context(self.lines.tracing())
            stack.enter_context(observed(self._evaluating))
            stack.enter_context(self._older.held())
            call = self._workload.lazy_call()
            call = call._replace(seconds=max(0.0, call.seconds - self.lines.seconds))
            with self._reading():
                self._read(call.arrays, waits=False)
        if not self.like:
            workload = self._workload
            workload.size = self._size
            workload.steps = Counter({kind: len(indices) for kind, indices in self.alike.items()})
            unsampled = set(itertools.chain(*self.alike.values())) - self.steps.keys()
            workload.unsampled = set() if self.shapeless else unsampled
        return call

    def outline(self) -> object:
        """Return what is equal for two calls that have the same operations and shapes."""
        graphs = (step.exported for step in self.steps.values())
        return self.kinds, self.waits, [list(one.specs.values()) for one in graphs if isinstance(one, Graph)]

    def weights(self) -> Counter[int]:
        """Return how many evaluations each in the sample stands for: those of its kind that are nearest."""
        weights = Counter[int]()
        for indices in self.alike.values():
            sampled = [position for position, index in enumerate(indices) if index in self.steps]
            borders = [0, *((a + b + 1) // 2 for a, b in itertools.pairwise(sampled)), len(indices)]
            for position, (start, end) in zip(sampled, itertools.pairwise(borders), strict=False):
                weights[indices[position]] = end - start
        return weights

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with self._lock:
            start = now()
            try:
                yield
            except UnreadableError as error:
                self.lines.stop()
                self.stopped = self.stopped or str(error)
            self.lines.seconds += now() - start

    @contextlib.contextmanager
    def _evaluating(self, arrays: list[mx.array], waits: bool) -> Iterator[None]:
        index = self.evaluations
        with self._reading():
            if threading.current_thread() not in self._older.threads:
                self._read(arrays, waits)
            elif not self._older.released.is_set():
                raise UnreadableError("the function waits for work on a thread that it did not start")
        yield
        if index in self.steps and not self._older.released.is_set():
            with self._reading():
                if any(Listing(arrays).pending()):
                    raise UnreadableError(
                        "the function evaluates inside a gradient, where MLX keeps the graph"
                    )

    def _read(self, arrays: list[mx.array], waits: bool) -> None:
        if self.stopped:
            return
        index = self.lines.evaluation = self.evaluations
        self.evaluations += 1
        line, kinds = self.lines.here().line, Listing(arrays, self._given).kinds()
        operations = kinds.total()
        self.kinds.update(kinds)
        self._size += max(operations, _OPERATIONS_OF_AN_EVALUATION)
        busy = operations > 0 or self._queued
        if busy and waits:
            self.waits[line] += 1
        self._queued = busy and not waits
        if operations > MAX_OPERATIONS:
            self.shapeless = f"one evaluation has over {MAX_OPERATIONS:,} operations"
        elif self._limit and self._size > self._limit:
            self.shapeless = "the call is too long to be read without a sample"
        is_sampled = operations and self._is_sampled(index, line, kinds)
        if self.shapeless:
            self.lines.stop()
        elif is_sampled:
            self.steps[index] = self._step(arrays)
        else:
            self.lines.skip(arrays, operations)

    def _is_sampled(self, index: int, line: str, kinds: Counter[str]) -> bool:
        """Decide by counts alone, so that every run takes the same sample."""
        kind: Hashable = line, frozenset(kinds.items())
        if kind not in self.alike:
            self._varied_operations += kinds.total()
            if self._varied_operations > _UNSAMPLED_OPERATIONS:  # no two steps are the same
                kind = line, kinds.total().bit_length()
        position, expected = len(self.alike[kind]), self._workload.steps[kind]
        self.alike[kind].append(index)
        if self.like:
            return index in self.like.steps
        if self._workload.size <= LONG_CALL_OPERATIONS and self._size <= _UNSAMPLED_OPERATIONS:
            return True
        # The first two and the last two are taken, so that a first or last step stands only for itself.
        if position < self._next_sample[kind] and position not in (1, expected - 2, expected - 1):
            return False
        samples = min(_MOST_SAMPLES, max(_LEAST_SAMPLES, _SAMPLED_OPERATIONS // kinds.total()))
        # An odd stride meets both of two steps that take turns.
        self._next_sample[kind] = position + (max(expected, position) // samples | 1)
        return True

    def _step(self, arrays: list[mx.array]) -> Step:
        listed, marks = self.lines.read(arrays, self._given)
        listed.specs = {name: (one.shape, one.dtype) for name, one in zip(listed.roots, arrays, strict=True)}
        step = Step(
            listed, self.lines.follow(marks), {name: dtype_name(mark.array.dtype) for name, mark in marks}
        )
        if self._shapes:
            try:
                step.exported = self._export(listed, arrays)
            except UnreadableError as error:
                step.exported = str(error)
        return step

    def _export(self, listed: Graph, arrays: list[mx.array]) -> Graph:
        if UPDATES.isdisjoint(node.kind for node in listed.nodes):
            return export(listed, arrays, self._given)
        exported = export(listed, arrays, self._given, computed_arrays(list(self._inputs.values())))
        updated = {exported.origin(node.inputs[0], VIEWS) for node in exported.nodes if node.kind in UPDATES}
        if updated.isdisjoint(exported.kept):
            return exported
        # Only a snapshot may be holding the old array. The search is slow, so it comes last.
        return export(listed, arrays, self._given, computed_arrays(self._workload.reach().arrays()))


def _pending_inputs(inputs: list[mx.array]) -> list[mx.array]:
    """Evaluate the inputs, as a benchmark does. Return those that are left pending instead."""
    pending = [copy.copy(one) for one in pending_arrays([*inputs, *mx.random.state])]  # type: ignore[misc]
    if sum(one.nbytes for one in pending) > _MAX_EVALUATED_INPUT_BYTES:
        with contextlib.suppress(UnreadableError):
            export(Graph([], []), [], pending)
            return pending
    evaluate(pending)
    return []
