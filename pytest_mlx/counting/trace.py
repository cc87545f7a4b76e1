"""One call's graphs: one for each evaluation inside it, and one for what it leaves pending.

Every evaluation's operations are counted. Lines and shapes take far longer to read, so of a long call they
are read for a sample. Evaluations that have the same operations and come from one line are one kind of step,
and each kind is sampled from its first step to its last.
"""

import contextlib
import copy
import gc
import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from pytest_mlx.counting.costs import UPDATES
from pytest_mlx.counting.lines import Lifetime, LineTracer
from pytest_mlx.counting.shapes import RefusedError, export
from pytest_mlx.counting.stand_ins import NEEDED_FOR
from pytest_mlx.counting.work import VIEWS, LineWork
from pytest_mlx.measure.graph import (
    COLLECTIVES,
    Graph,
    Listing,
    Spec,
    UnreadableError,
    computed_arrays,
    dtype_name,
    pending_arrays,
    settled,
)
from pytest_mlx.measure.intercept import (
    OlderThreads,
    can_intercept,
    intercepted,
    is_gradient,
    is_transform,
    observed,
)
from pytest_mlx.measure.state import WeakArrays, by_id, evaluate
from pytest_mlx.measure.workload import Call, Workload, now

__tracebackhide__ = True
LONG_CALL_OPERATIONS = 10_000  # a call is sampled if the one before it had more
MAX_OPERATIONS = 200_000  # of one evaluation, for shapes
_UNSAMPLED_OPERATIONS = 50_000  # with no call to go by, the sample starts after these
_OPERATIONS_OF_AN_EVALUATION = 32  # reading one takes as long as so many, however few it has
_LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLED_OPERATIONS = 4, 64, 4096  # of each kind of step
_CALLS_OF_A_TRACE = 5  # compiling takes as long as so many, however few the function makes
# A larger input that is still pending stays so, and a model can be counted without making its weights.
_MAX_EVALUATED_INPUT_BYTES = 64 * 2**20


@dataclass
class Step:
    """An evaluation in the sample."""

    listed: Graph
    # By name: the arrays that the function holds, and the types of those that it made.
    held: dict[str, Lifetime]
    dtypes: dict[str, str]
    risen_bytes: int  # how far the memory in use has risen since the call began
    dropped: Counter[Spec]  # arrays that Python has let go, so that only a graph may hold them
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
        self.evaluations: list[LineWork] = []  # all of them, with their operations, waits and terms
        self.kinds = Counter[str]()
        self.waits = Counter[str]()  # by line
        self.terms = defaultdict[str, Counter[str]](Counter)  # likewise
        self.stopped: str | None = None  # why some operations were not seen
        self.shapeless: str | None = None  # why some that were seen have no shapes
        self.workload, self._shapes, self.like, self._limit = workload, shapes, like, limit
        self._next_sample = Counter[Hashable]()
        self._size = self._varied_operations = 0
        self._calls = self._transforms = self._traced = 0
        self._refused: set[str] = set()  # by the export, which also sees the chains behind kernels
        self._queued = False  # whether there is work that no wait has followed
        self._ahead: set[int] = set()  # the arrays that were queued last, while the device is busy
        self._lock, self._older = threading.Lock(), OlderThreads()
        inputs = workload.reach().arrays()
        self._inputs, self._given = WeakArrays(by_id(inputs)), _pending_inputs(inputs)
        settled.clear()  # of an earlier call, whose compiled graph the export would refuse
        self._specs = {id(one): (one.shape, one.dtype) for one in inputs}
        self._known: dict[int, tuple[weakref.ref[mx.array], Spec]] = {}  # at the last evaluation, by id
        workload.synchronize()
        self._first_bytes = mx.get_active_memory()

    @property
    def may_communicate(self) -> bool:
        return self.stopped is not None or not COLLECTIVES.isdisjoint(self.kinds)

    @property
    def has_traced(self) -> bool:
        return any(terms["traced"] for terms in self.terms.values())

    @property
    def needs_second_call(self) -> bool:
        refused = self._refused.union(self.kinds)
        return not (self.may_communicate or self.shapeless or NEEDED_FOR.isdisjoint(refused))

    def run(self, lines: bool = True) -> Call:
        if not can_intercept():
            self.stopped = "calls into MLX cannot be intercepted in this Python"
        with contextlib.ExitStack() as stack:
            if lines:
                stack.enter_context(self.lines.tracing())
            stack.enter_context(self._older.held())
            with intercepted(self._note_traces), observed(self._evaluating):
                call = self.workload.lazy_call()
            call = call._replace(seconds=max(0.0, call.seconds - self.lines.seconds))
            with self._reading():
                self._read(call.arrays, waits=False, is_last=True)
        if not self.like:
            workload = self.workload
            workload.size = self._size
            workload.steps = Counter({kind: len(indices) for kind, indices in self.alike.items()})
            unsampled = set(itertools.chain(*self.alike.values())) - self.steps.keys()
            workload.unsampled = set() if self.shapeless else unsampled
        return call

    def outline(self) -> object:
        """Return what is equal for two calls that have the same operations and shapes."""
        graphs = (step.exported for step in self.steps.values())
        return self.kinds, self.waits, [list(one.specs.values()) for one in graphs if isinstance(one, Graph)]

    def results(self) -> object:
        """Return the shapes and types that each step evaluates."""
        return {index: list(step.listed.specs.values()) for index, step in self.steps.items()}

    def weights(self) -> Counter[int]:
        """Return how many evaluations each in the sample stands for."""
        return Counter(self.nearest().values())

    def nearest(self) -> dict[int, int]:
        """Return the evaluation in the sample that stands for each: the nearest of its kind."""
        nearest = {}
        for indices in self.alike.values():
            sampled = [position for position, index in enumerate(indices) if index in self.steps]
            borders = [0, *((a + b + 1) // 2 for a, b in itertools.pairwise(sampled)), len(indices)]
            for position, (start, end) in zip(sampled, itertools.pairwise(borders), strict=False):
                nearest.update(dict.fromkeys(indices[start:end], indices[position]))
        return nearest

    def _note_traces(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """A compiled function that calls into MLX is being traced. Under a gradient, it is not compiled."""
        if not is_transform(function):
            result = call(function, args, kwargs)
            self._calls += type(result) is mx.array
            return result
        calls, is_outermost = self._calls, not self._transforms
        self._transforms += 1
        try:
            return call(function, args, kwargs)
        finally:
            self._transforms -= 1
            is_mapped = int in map(type, gc.get_referents(function))  # mx.vmap holds its axes
            if is_outermost and self._calls > calls and not (is_gradient(function) or is_mapped):
                traced = self._calls - calls + _CALLS_OF_A_TRACE
                self._traced += traced
                self.terms[self.lines.here().line]["traced"] += traced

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
        index = len(self.evaluations)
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

    def _read(self, arrays: list[mx.array], waits: bool, is_last: bool = False) -> None:
        if self.stopped:
            return
        index = self.lines.evaluation = len(self.evaluations)
        if self.like and not self._follow(self.like, index):
            return
        line, listing = self.lines.here().line, Listing(arrays, self._given)
        kinds = listing.kinds()
        operations = kinds.total()
        self.kinds.update(kinds)
        self._size += max(operations, _OPERATIONS_OF_AN_EVALUATION)
        self._note_queue(line, arrays, kinds, waits, is_last)
        if operations > MAX_OPERATIONS:
            self.shapeless = f"one evaluation has over {MAX_OPERATIONS:,} operations"
        elif self._limit and self._size > self._limit:
            self.shapeless = "the call is too long to be read without a sample"
        held = (*arrays, *(mark.original() for mark in self.lines.marks))
        made = {id(one): (weakref.ref(one), (one.shape, one.dtype)) for one in held if one is not None}
        is_sampled = operations and self._is_sampled(index, line, kinds)
        if self.shapeless:
            self.lines.stop()
        elif is_sampled:
            self.steps[index] = self._step(arrays)
        else:
            self.lines.skip(arrays, listing)
        if operations:
            self._known = {key: known for key, known in self._known.items() if known[0]() is not None}
            self._known |= made

    def _follow(self, like: "Trace", index: int) -> bool:
        """Return whether this evaluation is in the other's sample. Lines are traced only for those."""
        coming = (one for one in range(index + 1, len(like.evaluations)) if like.evaluations[one].operations)
        self.lines.is_paused = like.steps.keys().isdisjoint(itertools.islice(coming, 1))
        if index not in like.steps:
            self.evaluations.append(LineWork("", ""))
        return index in like.steps

    def _note_queue(
        self, line: str, arrays: list[mx.array], kinds: Counter[str], waits: bool, is_last: bool
    ) -> None:
        """A wait for the newest work empties the queue. The device then idles while Python builds more."""
        operations, terms = kinds.total(), Counter[str]()
        if not self._ahead:
            terms["idle"] = operations
        has_waited = waits and (operations > 0 or self._queued)
        if waits and (operations or not arrays or not self._ahead.isdisjoint(map(id, arrays))):
            self._ahead = set()
        elif operations:
            self._ahead = set(map(id, arrays))
        if has_waited:
            self.waits[line] += 1
            terms["overlapped"] = int(bool(self._ahead))
        self._queued = not waits and (operations > 0 or self._queued)
        if not is_last:  # which has no line in the function
            self.terms[line] += terms
        terms.update(views=sum(kinds[name] for name in VIEWS), traced=self._traced)
        self._traced = 0
        self.evaluations.append(LineWork("", "", operations, waits=int(has_waited), terms=terms))

    def _is_sampled(self, index: int, line: str, kinds: Counter[str]) -> bool:
        """Decide by counts alone, so that every run takes the same sample."""
        kind: Hashable = line, frozenset(kinds.items())
        if kind not in self.alike:
            self._varied_operations += kinds.total()
            if self._varied_operations > _UNSAMPLED_OPERATIONS:  # no two steps are the same
                kind = line, kinds.total().bit_length()
        position, expected = len(self.alike[kind]), self.workload.steps[kind]
        self.alike[kind].append(index)
        if self.like:
            return True
        if self.workload.size <= LONG_CALL_OPERATIONS and self._size <= _UNSAMPLED_OPERATIONS:
            return True
        # The first two and the last two are taken, so that a first or last step stands only for itself.
        if position < self._next_sample[kind] and position not in (1, expected - 2, expected - 1):
            return False
        samples = min(_MOST_SAMPLES, max(_LEAST_SAMPLES, _SAMPLED_OPERATIONS // kinds.total()))
        # An odd stride meets both of two steps that take turns.
        self._next_sample[kind] = position + (max(expected, position) // samples | 1)
        return True

    def _step(self, arrays: list[mx.array]) -> Step:
        if self.workload.size > LONG_CALL_OPERATIONS and not self.like:
            gc.collect()  # or the peak would depend on when it last ran by itself
        listed, marks = self.lines.read(arrays, self._given)
        listed.specs = {name: (one.shape, one.dtype) for name, one in zip(listed.roots, arrays, strict=True)}
        if self._limit:  # the first call
            made = (mark.array for name, mark in marks if listed.producers[name].name not in VIEWS)
            self.workload.check_room(max((array.nbytes for array in made), default=0))
        dtypes = {name: dtype_name(mark.array.dtype) for name, mark in marks}
        self.workload.synchronize()
        risen_bytes = mx.get_active_memory() - self._first_bytes
        step = Step(listed, self.lines.follow(marks), dtypes, risen_bytes, self._dropped())
        if self._shapes:
            try:
                step.exported = self._export(listed, arrays)
            except UnreadableError as error:
                step.exported = str(error)
                self._refused.add(error.kind if isinstance(error, RefusedError) else "")
        return step

    def _dropped(self) -> Counter[Spec]:
        """Return the arrays that Python has let go since the call began, or since the last evaluation."""
        held = dict(self._inputs)
        # The search is slow. The first is for what only a snapshot still holds.
        if len(self.evaluations) == 1 or len(held) < len(self._specs):
            held = by_id(self.workload.reach().arrays())
        kept = {key for key in self._inputs if key in held}
        dropped = Counter(spec for key, spec in self._specs.items() if key not in kept)
        for key, (reference, spec) in self._known.items():
            if reference() is None:
                dropped[spec] += 1
            else:
                kept.add(key)
        # A compiled function replaces even the state that it leaves alone, such as frozen weights.
        renewed = computed_arrays([one for key, one in held.items() if key not in kept])
        return dropped - Counter((one.shape, one.dtype) for one in renewed)

    def _export(self, listed: Graph, arrays: list[mx.array]) -> Graph:
        if UPDATES.isdisjoint(node.kind for node in listed.nodes):
            return export(listed, arrays, self._given)
        exported = export(listed, arrays, self._given, computed_arrays(list(self._inputs.values())))
        updated = {exported.origin(node.inputs[0], VIEWS) for node in exported.nodes if node.kind in UPDATES}
        if updated.isdisjoint(exported.kept):
            return exported
        # Only a snapshot may be holding the old array. The search is slow, so it comes last.
        return export(listed, arrays, self._given, computed_arrays(self.workload.reach().arrays()))


def _pending_inputs(inputs: list[mx.array]) -> list[mx.array]:
    """Evaluate the inputs, as a benchmark does. Return those that are left pending instead."""
    pending = [copy.copy(one) for one in pending_arrays([*inputs, *mx.random.state])]  # type: ignore[misc]
    if sum(one.nbytes for one in pending) > _MAX_EVALUATED_INPUT_BYTES:
        with contextlib.suppress(UnreadableError):
            export(Graph([], []), [], pending)
            return pending
    evaluate(pending)
    return []
