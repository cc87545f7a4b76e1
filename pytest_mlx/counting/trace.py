"""One call's graphs: one for each evaluation inside it, and one for what it leaves pending."""

import contextlib
import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from pytest_mlx.counting.costs import UPDATES
from pytest_mlx.counting.evaluations import observed
from pytest_mlx.counting.lines import Evaluation, LineTracer
from pytest_mlx.counting.shapes import RefusedError, export
from pytest_mlx.counting.sites import find_site
from pytest_mlx.counting.stand_ins import NEEDED_FOR
from pytest_mlx.counting.work import Site
from pytest_mlx.measure.graph import COLLECTIVES, Graph, Listing, UnreadableError, pending_arrays
from pytest_mlx.measure.state import evaluate

MAX_OPERATIONS = 50_000  # for shapes, which take twenty times as long to read as the operations' names
MAX_EVALUATIONS = 20_000
# A larger input that is still pending stays so, and a model can be counted without making its weights.
_MAX_EVALUATED_INPUT_BYTES = 64 * 2**20

Arrays = Callable[[], list[mx.array]]


@dataclass
class Part:
    listed: Graph
    exported: Graph | UnreadableError | None  # None if shapes were not asked for


@dataclass
class Trace:
    parts: list[Part] = field(default_factory=list)  # as far as the limit on operations allows
    kinds: Counter[str] = field(default_factory=Counter)  # of the whole call
    waits: int = 0
    stopped: str | None = None  # why some operations were not seen
    shapeless: str | None = None  # why some that were seen have no shapes
    lines: list[Evaluation[Site]] = field(default_factory=list)  # for the first parts, if asked for
    called_compiled: bool = False  # known only with lines

    @property
    def may_communicate(self) -> bool:
        return self.stopped is not None or not COLLECTIVES.isdisjoint(self.kinds)

    @property
    def needs_second_call(self) -> bool:
        return not (self.may_communicate or self.shapeless or NEEDED_FOR.isdisjoint(self.kinds))

    def limit(self, operations: int) -> None:
        if self.kinds.total() > operations and not self.shapeless:
            self.shapeless = f"the call has over {operations:,} operations"


def trace(
    call: Arrays, held: Arrays, shapes: bool = True, limit: int = MAX_OPERATIONS, lines: bool = False
) -> Trace:
    """`call` returns the arrays whose work counts; `held`, those that the caller holds at that moment."""
    return _Tracer(held, shapes, limit).run(call, lines)


class _Tracer:
    def __init__(self, held: Arrays, shapes: bool, limit: int) -> None:
        self._held, self._shapes, self._limit = held, shapes, limit
        self._trace, self._lock = Trace(), threading.Lock()
        self._given: list[mx.array] = []
        self._evaluations = 0
        self._queued = False
        self._lines = LineTracer(find_site, whole_loop=shapes)  # beside shapes, lines cost little

    def run(self, call: Arrays, lines: bool) -> Trace:
        self._given = _pending_inputs(self._held())
        with self._lines.tracing() if lines else contextlib.nullcontext():
            with observed(self._evaluating):
                arrays = call()
            with self._until_unreadable():
                self._read(arrays, waits=False)
        self._trace.called_compiled = self._lines.called_compiled
        return self._trace

    @contextlib.contextmanager
    def _until_unreadable(self) -> Iterator[None]:
        try:
            with self._lines.paused():
                yield
        except UnreadableError as error:
            self._lines.stop()
            self._trace.stopped = self._trace.stopped or str(error)

    @contextlib.contextmanager
    def _evaluating(self, arrays: list[mx.array], waits: bool) -> Iterator[None]:
        pending = False
        with self._lock, self._until_unreadable():
            pending = self._read(arrays, waits)
        yield
        with self._lock, self._until_unreadable():
            if pending and any(Listing(arrays).pending()):
                raise UnreadableError("the function evaluates inside a gradient, where MLX keeps the graph")

    def _read(self, arrays: list[mx.array], waits: bool) -> bool:
        """Return whether any operation is pending."""
        if self._trace.stopped:
            return False
        if self._evaluations > MAX_EVALUATIONS:
            raise UnreadableError(f"the function evaluates over {MAX_EVALUATIONS:,} times")
        self._evaluations += 1
        traced = self._lines.read(arrays, self._given)[0] if self._lines.is_active else None
        listing = traced.listed if traced else Listing(arrays, self._given)
        kinds = listing.kinds()
        busy = bool(kinds) or self._queued
        self._trace.waits += waits and busy
        self._queued = busy and not waits
        if traced:
            self._trace.lines.append(traced._replace(waited=waits and busy))
        self._trace.kinds.update(kinds)
        self._trace.limit(self._limit)
        if not self._trace.shapeless:
            listed = listing if isinstance(listing, Graph) else listing.graph()
            self._trace.parts.append(Part(listed, self._exported(listed, kinds, arrays)))
        return bool(kinds)

    def _exported(
        self, listed: Graph, kinds: Counter[str], arrays: list[mx.array]
    ) -> Graph | UnreadableError | None:
        if not self._shapes:
            return None
        if not kinds:
            return Graph([], listed.roots)
        if refused := sorted(kinds.keys() & NEEDED_FOR):
            return RefusedError(refused[0])
        held = self._held() if kinds.keys() & UPDATES else []
        pending = set(map(id, pending_arrays(held)))
        try:
            return export(listed, arrays, self._given, [one for one in held if id(one) not in pending])
        except UnreadableError as error:
            return error


def _pending_inputs(held: list[mx.array]) -> list[mx.array]:
    """Evaluate the inputs, as a benchmark does. Return those that are left pending instead."""
    pending = [copy.copy(one) for one in pending_arrays([*held, *mx.random.state])]  # type: ignore[misc]
    if sum(one.nbytes for one in pending) > _MAX_EVALUATED_INPUT_BYTES:
        with contextlib.suppress(UnreadableError):
            export(Graph([], []), [], pending)
            return pending
    evaluate(pending)
    return []
