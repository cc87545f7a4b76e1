"""Giving each pending operation the source line that made it.

Each array that a call into MLX returns is marked with the calling line. An operation belongs to the first
mark that needs it.
"""

import contextlib
import ctypes
import gc
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten

from pytest_mlx.counting.calls import TRANSFORMED, Call, call_method, can_intercept, intercepted
from pytest_mlx.measure.graph import Graph, Listing, Node

Place = TypeVar("Place")
# Lines cover a call's first evaluations, until so many operations have been listed. A loop repeats itself.
MAX_OPERATIONS, MAX_OPERATIONS_OF_A_LOOP = 100_000, 6_000
_LOOP_EVALUATIONS = 8
_COPY, _INIT, _SET_ITEM = mx.array.__copy__, mx.array.__init__, mx.array.__setitem__
_DTYPE = vars(mx.array)["dtype"].fget
_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Origin(NamedTuple, Generic[Place]):
    place: Place
    # Where a transformation that was called there made the operation: "backward" for a gradient, "compiled"
    # for a compiled function that ran no Python, and else "traced".
    role: str = ""


class Mark(NamedTuple, Generic[Place]):
    array: mx.array  # a copy, which an update in place leaves as it is
    original: "weakref.ref[mx.array]"
    origin: Origin[Place]


@dataclass
class Lifetime:
    """How long the function holds an array."""

    last_evaluation: float = math.inf  # by index
    reference: object = None


class Evaluation(NamedTuple, Generic[Place]):
    place: Place  # the line that asked for it
    listed: Graph  # each node with its Origin, except those made after the limit was reached
    held: dict[str, Lifetime]  # its arrays that the function holds, by name
    dtypes: dict[str, mx.Dtype]  # of its arrays that MLX returned, in the order in which they were made
    waited: bool = False


class LineTracer(Generic[Place]):
    def __init__(self, locate: Callable[[FrameType], Place], whole_loop: bool = False) -> None:
        self._locate, self._whole_loop = locate, whole_loop
        self._budget = 0
        self.marks: list[Mark[Place]] = []  # of arrays that may still be pending
        self._last_compiled: Origin[Place] | None = None
        self._reader: int | None = None  # the thread whose calls are ours
        self._lifetimes: dict[int, Lifetime] = {}  # by the array's id
        self._evaluations = 0
        self._leave_mlx: Callable[[], None] = lambda: None
        self.called_compiled = False  # whether a compiled function ran without its Python

    @property
    def is_active(self) -> bool:
        return self._budget > 0

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._budget = MAX_OPERATIONS if can_intercept() else 0
        try:
            with intercepted(self._wrap) as self._leave_mlx:
                yield
        finally:
            self.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._reader = self._reader, threading.get_ident()
        try:
            yield
        finally:
            self._reader = before

    def stop(self) -> None:
        self._budget = 0
        self._leave_mlx()
        self.marks.clear()
        while self._lifetimes:
            self._lifetimes.popitem()[1].reference = None

    def read(
        self, arrays: Sequence[mx.array], given: Sequence[mx.array] = ()
    ) -> tuple[Evaluation[Place], list[tuple[str, Mark[Place]]]]:
        """List what `arrays` need, before they are evaluated. Return that, and its marks by name.

        Drop the marks before evaluating, or MLX could neither free nor reuse a buffer.
        """
        marks = self.marks[:]
        whole = Listing(arrays, given, [mark.array for mark in marks]).graph()
        roots, names = whole.roots[: len(arrays)], whole.roots[len(arrays) :]
        needed = set(needed_by(whole, roots, set()))
        listed = Graph([node for node in whole.nodes if node in needed], roots, whole.specs, whole.given)
        named = [(name, mark) for name, mark in zip(names, marks, strict=True) if whole.is_computed(name)]
        place = self._locate(sys._getframe())
        evaluated = [(name, mark) for name, mark in named if name in listed.producers]
        _set_origins(listed, evaluated)
        if len(marks) < self._budget:
            # A compiled function does not return the arrays that it writes to its captured state.
            unmarked = self._last_compiled or Origin(place)
            for node in listed.nodes:
                node.origin = node.origin or unmarked
        held = self._follow(evaluated)
        dtypes = {name: call_method(_DTYPE, mark.array) for name, mark in evaluated}
        self.marks[: len(marks)] = _in_use(whole, [pair for pair in named if pair[0] not in listed.producers])
        self._evaluations += 1
        self._budget -= max(len(whole.nodes), len(marks)) + 1
        is_loop = self._evaluations >= _LOOP_EVALUATIONS and not self._whole_loop
        if self._budget <= (MAX_OPERATIONS - MAX_OPERATIONS_OF_A_LOOP if is_loop else 0):
            self.stop()
        return Evaluation(place, listed, held, dtypes), evaluated

    def _follow(self, named: list[tuple[str, Mark[Place]]]) -> dict[str, Lifetime]:
        latest = {id(array): (name, array) for name, mark in named if (array := mark.original()) is not None}
        held = {}
        for key, (name, array) in latest.items():
            self._release(key)  # updated in place
            reference = weakref.ref(array, lambda _, key=key: self._release(key))  # type: ignore[misc]
            held[name] = self._lifetimes[key] = Lifetime(reference=reference)
        return held

    def _release(self, key: int) -> None:
        if lifetime := self._lifetimes.pop(key, None):
            lifetime.last_evaluation, lifetime.reference = self._evaluations - 1, None

    def _wrap(self, call: Call) -> Call:
        def marking(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if len(self.marks) >= self._budget:
                return call(function, *args, **kwargs)
            if type(function) is TRANSFORMED or function is mx.vjp:
                return self._transform(call, function, args, kwargs)
            result = call(function, *args, **kwargs)
            if type(result) is mx.array:
                self._mark((result,))
            elif function is _SET_ITEM or function is _INIT:
                self._mark(args[:1])
            elif type(result) in (list, tuple) and _starts_with_array(result):
                self._mark(_leaves(result))
            return result

        return marking

    def _transform(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any:
        marks = len(self.marks)
        result = call(function, *args, **kwargs)
        role = "backward" if _is_gradient(function) else "compiled" if len(self.marks) == marks else "traced"
        self._mark(_leaves(result), role)
        if role != "backward":
            self._last_compiled = Origin(self._locate(sys._getframe()), role)
            self.called_compiled |= role == "compiled"
        return result

    def _mark(self, arrays: Iterable[mx.array], role: str = "") -> None:
        if threading.get_ident() != self._reader:
            origin = Origin(self._locate(sys._getframe(2)), role)
            for array in arrays:
                copy = call_method(_COPY, array)
                _hide_from_collector(copy)  # which would report it as the call's state
                self.marks.append(Mark(copy, weakref.ref(array), origin))


def needed_by(graph: Graph, names: Iterable[str], known: set[Node]) -> list[Node]:
    """Return the operations that these arrays need, short of the known ones, and add them to those."""
    todo, found = list(names), []
    while todo:
        name = todo.pop()
        if (node := graph.producers.get(name)) and node not in known and name not in graph.given:
            known.add(node)
            found.append(node)
            todo += node.inputs
    return found


def _starts_with_array(value: Any) -> bool:
    while type(value) in (list, tuple) and value:
        value = value[0]
    return type(value) is mx.array


def _leaves(tree: object) -> list[mx.array]:
    flat: Any = tree_flatten(tree)
    return [leaf for _, leaf in flat if type(leaf) is mx.array]


def _is_gradient(function: object) -> bool:
    """A gradient or a checkpoint holds only its type and its function; the others hold arguments too."""
    return function is mx.vjp or len(gc.get_referents(function)) == 2


def _set_origins(listed: Graph, named: list[tuple[str, Mark[Place]]]) -> None:
    known: set[Node] = set()
    for name, mark in named:
        is_checkpoint = listed.producers[name].name == "CustomTransforms"
        for node in needed_by(listed, [name], known):
            node.origin = Origin(mark.origin.place) if is_checkpoint else mark.origin


def _in_use(whole: Graph, named: list[tuple[str, Mark[Place]]]) -> list[Mark[Place]]:
    """Return the marks that some array of the function still needs. Others would keep their inputs alive."""
    needed = set(needed_by(whole, (name for name, mark in named if mark.original() is not None), set()))
    return [mark for name, mark in named if whole.producers[name] in needed]
