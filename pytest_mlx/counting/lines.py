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
from typing import Any, NamedTuple

import mlx.core as mx

from pytest_mlx.counting.sites import stack_at
from pytest_mlx.counting.work import Site
from pytest_mlx.measure.graph import Graph, Listing, Node
from pytest_mlx.measure.intercept import TRANSFORMED, call_method, intercepted, leaves, observing
from pytest_mlx.measure.workload import now

__tracebackhide__ = True
_COPY, _INIT, _SET_ITEM = mx.array.__copy__, mx.array.__init__, mx.array.__setitem__
_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Origin(NamedTuple):
    sites: tuple[Site, ...]  # the line, and those that called it
    # Where a transformation that was called there made the operation: "backward" for a gradient, "compiled"
    # for a compiled function that ran no Python, and else "traced".
    role: str = ""
    module: str = ""  # the nn.Module that was running, in a profile


class Mark(NamedTuple):
    array: mx.array  # a copy, which an update in place leaves as it is
    original: "weakref.ref[mx.array]"
    origin: Origin


@dataclass(eq=False)
class Lifetime:
    """How long the function holds an array that has been evaluated."""

    site: Site
    reference: object
    last_evaluation: float = math.inf  # by index


class LineTracer:
    def __init__(self, find_module: Callable[[], str] = str) -> None:
        self._find_module = find_module
        self.is_active = False
        self.marks: list[Mark] = []  # of arrays that may still be pending
        self.evaluation = 0  # the index of the latest, for the caller to set
        self.stacks: dict[tuple[Site, ...], None] = {}  # in the order in which they first ran
        self.feeds: dict[tuple[Site, Site], None] = {}  # a line that evaluated arrays came from, and a reader
        self.called_compiled = False  # whether a compiled function ran without its Python
        self.seconds = 0.0  # spent on marks
        self._last_compiled: Origin | None = None
        self._lifetimes: dict[int, Lifetime] = {}  # by the array's id

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self.is_active = True
        try:
            with intercepted(self._hook):
                yield
        finally:
            self.stop()

    def stop(self) -> None:
        self.is_active = False
        self.marks.clear()
        while self._lifetimes:
            self._lifetimes.popitem()[1].reference = None

    def here(self, role: str = "") -> Origin:
        sites = stack_at(sys._getframe())
        self.stacks[sites] = None
        return Origin(sites, role, self._find_module())

    def read(
        self, arrays: Sequence[mx.array], given: Sequence[mx.array] = ()
    ) -> tuple[Graph, list[tuple[str, Mark]]]:
        """List what `arrays` need, before they are evaluated. Return that, and its marks by name.

        Drop the marks before evaluating, or MLX could neither free nor reuse a buffer.
        """
        marks = self.marks[:]
        whole = Listing(arrays, given, [mark.array for mark in marks]).graph()
        roots, names = whole.roots[: len(arrays)], whole.roots[len(arrays) :]
        needed = set(needed_by(whole, roots, set()))
        listed = Graph([node for node in whole.nodes if node in needed], roots, whole.specs, whole.given)
        named = [(name, mark) for name, mark in zip(names, marks, strict=True) if whole.is_computed(name)]
        evaluated = [(name, mark) for name, mark in named if name in listed.producers]
        # A compiled function does not return the arrays that it writes to its captured state.
        _set_origins(listed, evaluated, self._last_compiled or self.here())
        self.marks[: len(marks)] = _in_use(whole, [pair for pair in named if pair[0] not in listed.producers])
        return listed, evaluated

    def skip(self, arrays: list[mx.array], operations: int) -> None:
        """Drop the marks that these arrays need. That is quick if no other marked array is pending."""
        held = [mark.array for mark in self.marks if mark.original() is not None]
        if Listing(arrays, marked=held).kinds().total() == operations:
            self.marks.clear()
        else:
            self.read(arrays)

    def follow(self, named: list[tuple[str, Mark]]) -> dict[str, Lifetime]:
        """Return the lifetimes of the arrays that the function holds. An update in place goes on with one."""
        latest = {id(mark.original()): (name, mark) for name, mark in named}
        held = {}
        for key, (name, mark) in latest.items():
            if (array := mark.original()) is not None:
                reference = weakref.ref(array, lambda _, key=key: self._release(key))  # type: ignore[misc]
                held[name] = self._lifetimes.setdefault(key, Lifetime(mark.origin.sites[0], reference))
        return held

    def _release(self, key: int) -> None:
        if lifetime := self._lifetimes.pop(key, None):
            lifetime.last_evaluation = self.evaluation

    def _hook(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        marks = len(self.marks)
        result = call(function, *args, **kwargs)
        if not self.is_active or threading.get_ident() in observing:
            return result
        arrays = args[:1] if function is _SET_ITEM or function is _INIT else leaves(result)
        if type(function) is TRANSFORMED or function is mx.vjp:
            self._mark_transformed(arrays, function, ran_python=len(self.marks) != marks)
        elif arrays:
            self._mark(arrays, "", args)
        return result

    def _mark_transformed(self, arrays: list[mx.array], function: object, ran_python: bool) -> None:
        # A gradient or a checkpoint holds only its type and its function; the others hold arguments too.
        if function is mx.vjp or len(gc.get_referents(function)) == 2:
            self._mark(arrays, "backward")
        else:
            self._last_compiled = self._mark(arrays, "traced" if ran_python else "compiled")
            self.called_compiled |= not ran_python

    def _mark(self, arrays: list[mx.array], role: str, arguments: Iterable[object] = ()) -> Origin:
        start, origin = now(), self.here(role)
        for argument in arguments:
            if lifetime := self._lifetimes.get(id(argument)):
                self.feeds[lifetime.site, origin.sites[0]] = None
        for array in arrays:
            copy = call_method(_COPY, array)
            _hide_from_collector(copy)  # which would report it as the call's state
            self.marks.append(Mark(copy, weakref.ref(array), origin))
        self.seconds += now() - start
        return origin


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


def _set_origins(listed: Graph, named: list[tuple[str, Mark]], unmarked: Origin) -> None:
    known: set[Node] = set()
    for name, mark in named:
        is_checkpoint = listed.producers[name].name == "CustomTransforms"
        for node in needed_by(listed, [name], known):
            node.origin = mark.origin._replace(role="") if is_checkpoint else mark.origin
    for node in listed.nodes:
        node.origin = node.origin or unmarked


def _in_use(whole: Graph, named: list[tuple[str, Mark]]) -> list[Mark]:
    """Return the marks that some array of the function still needs. Others would keep their inputs alive."""
    needed = set(needed_by(whole, (name for name, mark in named if mark.original() is not None), set()))
    return [mark for name, mark in named if whole.producers[name] in needed]
