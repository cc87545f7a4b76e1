"""One call's graphs: one for each evaluation inside it, and one for what it leaves pending."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from pytest_mlx.counting import graph
from pytest_mlx.counting.costs import UPDATES
from pytest_mlx.counting.evaluations import observed
from pytest_mlx.counting.graph import COLLECTIVES, Graph, RefusedError, UnreadableError
from pytest_mlx.counting.stand_ins import NEEDED_FOR

MAX_OPERATIONS = 50_000
MAX_EVALUATIONS = 2_000
# A larger input that is still pending stays so, and a model can be counted without making its weights.
_MAX_EVALUATED_INPUT_BYTES = 64 * 2**20

Arrays = Callable[[], list[mx.array]]


@dataclass
class Part:
    listed: Graph
    exported: Graph | UnreadableError


@dataclass
class Trace:
    parts: list[Part] = field(default_factory=list)
    waits: int = 0
    stopped: str | None = None  # what is missing, if reading ended early

    @property
    def kinds(self) -> set[str]:
        return {node.kind for part in self.parts for node in part.listed.nodes}

    @property
    def may_communicate(self) -> bool:
        return self.stopped is not None or not COLLECTIVES.isdisjoint(self.kinds)

    @property
    def needs_second_call(self) -> bool:
        return not (self.may_communicate or NEEDED_FOR.isdisjoint(self.kinds))


def trace(call: Arrays, held: Arrays) -> Trace:
    """`call` returns the arrays whose work counts; `held`, those that the caller holds at that moment."""
    return _Tracer(held).run(call)


class _Tracer:
    def __init__(self, held: Arrays) -> None:
        self._held, self._trace, self._lock = held, Trace(), threading.Lock()
        self._given: list[mx.array] = []
        self._operations = 0
        self._queued = False

    def run(self, call: Arrays) -> Trace:
        with self._until_unreadable():
            self._given = _pending_inputs(self._held())
        with observed(self._evaluating):
            arrays = call()
        with self._until_unreadable():
            self._read(arrays)
        return self._trace

    @contextlib.contextmanager
    def _until_unreadable(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            self._trace.stopped = self._trace.stopped or str(error)

    @contextlib.contextmanager
    def _evaluating(self, arrays: list[mx.array], waits: bool) -> Iterator[None]:
        pending = False
        with self._lock, self._until_unreadable():
            pending = self._read(arrays)
            self._trace.waits += waits and (pending or self._queued)
            self._queued = not waits and (pending or self._queued)
        yield
        with self._lock, self._until_unreadable():
            if pending and graph.list_operations(arrays).nodes:
                raise UnreadableError("all work after an evaluation inside a gradient, which keeps its graph")

    def _read(self, arrays: list[mx.array]) -> bool:
        """Returns whether any operation is pending."""
        if self._trace.stopped:
            return False
        if len(self._trace.parts) > MAX_EVALUATIONS:
            raise UnreadableError(f"all work after the first {MAX_EVALUATIONS:,} evaluations")
        listed = graph.list_operations(arrays, self._given)
        self._operations += len(listed.nodes)
        if self._operations > MAX_OPERATIONS:
            raise UnreadableError(f"the work of a call with over {MAX_OPERATIONS:,} operations")
        self._trace.parts.append(Part(listed, self._exported(listed, arrays)))
        return bool(listed.nodes)

    def _exported(self, listed: Graph, arrays: list[mx.array]) -> Graph | UnreadableError:
        kinds = {node.kind for node in listed.nodes}
        if not kinds:
            return Graph([], listed.roots)
        if refused := sorted(kinds & NEEDED_FOR):
            return RefusedError(refused[0])
        held = self._held() if kinds & UPDATES else []
        kept = [one for one, (_, pending) in zip(held, graph.names_of(held), strict=True) if not pending]
        try:
            return graph.export(arrays, self._given, kept)
        except UnreadableError as error:
            return error


def _pending_inputs(held: list[mx.array]) -> list[mx.array]:
    """Evaluate the inputs, as a benchmark does. Returns those that are left pending instead."""
    held = [*held, *mx.random.state]  # type: ignore[misc]
    pending = [copy.copy(one) for one, (_, lazy) in zip(held, graph.names_of(held), strict=True) if lazy]
    if sum(one.nbytes for one in pending) > _MAX_EVALUATED_INPUT_BYTES:
        with contextlib.suppress(UnreadableError):
            graph.export([], pending)
            return pending
    mx.eval(pending)
    return []
