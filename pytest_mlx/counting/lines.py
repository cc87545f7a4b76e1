"""Giving each pending operation the source line that made it.

Each array that a call into MLX returns is marked with the calling line. An operation belongs to the first
mark that needs it.
"""

import contextlib
import functools
import linecache
import math
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import mlx.core as mx

from pytest_mlx.counting.work import Site
from pytest_mlx.measure.graph import Graph, Listing, Node
from pytest_mlx.measure.intercept import (
    TRANSFORMED,
    hidden_copy,
    intercepted,
    is_gradient,
    made_by,
    observing,
)
from pytest_mlx.measure.workload import Workload, now

__tracebackhide__ = True
_SOURCE_CHARACTERS = 100
_MLX, _PLUGIN = Path(mx.__file__).resolve().parent, Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_INVOKE = Workload.invoke.__code__
_sites: dict[object, tuple[Site, object]] = {}  # each with its code, held to keep its id


class Origin(NamedTuple):
    sites: tuple[Site, ...]  # the line, and those that called it
    # Where a transformation that was called there made the operation: "backward" for a gradient, "compiled"
    # for a compiled function that ran no Python, and else "traced". A profile marks the "gradient" of a line.
    role: str = ""
    module: str = ""  # the nn.Module that was running, in a profile

    @property
    def line(self) -> str:
        return self.sites[0].key


class Mark(NamedTuple):
    array: mx.array  # a copy, which an update in place leaves as it is
    original: "weakref.ref[mx.array]"
    origin: Origin


@dataclass(eq=False)
class Lifetime:
    """How long the function holds an array that has been evaluated."""

    line: str
    reference: object
    last_evaluation: float = math.inf  # by index


class LineTracer:
    def __init__(self, find_module: Callable[[], str] = str) -> None:
        self._find_module = find_module
        self.is_active = self.is_paused = False
        self.marks: list[Mark] = []  # of arrays that may still be pending
        self.evaluation = 0  # the index of the latest, for the caller to set
        self.stacks: dict[tuple[Site, ...], None] = {}  # in the order in which they first ran
        self.feeds: dict[tuple[str, str], None] = {}  # a line that evaluated arrays came from, and a reader
        self.called_compiled = False  # whether a compiled function ran without its Python
        self.seconds = 0.0  # spent on marks; the caller adds its reading of graphs
        self._skipped_operations = 0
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
        self._lifetimes.clear()

    def here(self, role: str = "") -> Origin:
        sites = _stack()
        self.stacks[sites] = None
        return Origin(sites, role, self._find_module())

    def read(
        self, arrays: Sequence[mx.array], given: Sequence[mx.array] = ()
    ) -> tuple[Graph, list[tuple[str, Mark]]]:
        """List what `arrays` need, before they are evaluated. Return that, and its marks by name.

        Drop the marks before evaluating, or MLX could neither free nor reuse a buffer.
        """
        marks = self.marks[:]
        whole = Listing([*arrays, *(mark.array for mark in marks)], given).graph()
        roots, names = whole.roots[: len(arrays)], whole.roots[len(arrays) :]
        needed = set(whole.needed_by(roots, set()))
        listed = replace(whole, nodes=[node for node in whole.nodes if node in needed], roots=roots)
        named = [(name, mark) for name, mark in zip(names, marks, strict=True) if whole.is_computed(name)]
        evaluated = [(name, mark) for name, mark in named if name in listed.producers]
        # A compiled function does not return the arrays that it writes to its captured state.
        _set_origins(listed, evaluated, self._last_compiled or self.here())
        # A mark that no array of the function needs would keep its inputs alive.
        held = (name for name, mark in named if mark.original() is not None)
        in_use = set(whole.needed_by(held, needed))
        self.marks[: len(marks)] = [mark for name, mark in named if whole.producers[name] in in_use]
        return listed, evaluated

    def skip(self, arrays: list[mx.array], listing: Listing) -> None:
        """Drop the marks that these arrays need. That is quick if no other marked array is pending."""
        # Dropping takes time for each mark, also for those that must stay. So wait until that pays.
        self._skipped_operations += listing.size
        if not 0 < len(self.marks) <= 8 * self._skipped_operations:
            return
        self._skipped_operations = 0
        held = [mark.array for mark in self.marks if mark.original() is not None]
        if Listing(arrays + held).size <= listing.size:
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
                held[name] = self._lifetimes.setdefault(key, Lifetime(mark.origin.line, reference))
        return held

    def _release(self, key: int) -> None:
        if lifetime := self._lifetimes.pop(key, None):
            lifetime.last_evaluation = self.evaluation

    def _hook(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        marks = len(self.marks)
        result = call(function, args, kwargs)
        if self.is_paused or not self.is_active or threading.get_ident() in observing:
            return result
        arrays = made_by(function, args, result)
        is_transformed = type(function) is TRANSFORMED
        if is_gradient(function):
            self._mark(arrays, "backward")
        elif is_transformed and len(self.marks) != marks:  # its Python has run
            self._last_compiled = self._mark(arrays, "traced")
        elif is_transformed:
            self._last_compiled = self._mark(arrays, "compiled")
            self.called_compiled = True
        elif arrays:
            self._mark(arrays, "", args)
        return result

    def _mark(self, arrays: list[mx.array], role: str, arguments: Iterable[object] = ()) -> Origin:
        start, origin = now(), self.here(role)
        for argument in arguments:
            if lifetime := self._lifetimes.get(id(argument)):
                self.feeds[lifetime.line, origin.line] = None
        for array in arrays:
            self.marks.append(Mark(hidden_copy(array), weakref.ref(array), origin))
        self.seconds += now() - start
        return origin


def _set_origins(listed: Graph, named: list[tuple[str, Mark]], unmarked: Origin) -> None:
    known: set[Node] = set()
    for name, mark in named:
        is_checkpoint = listed.producers[name].name == "CustomTransforms" and mark.origin.role != "gradient"
        for node in listed.needed_by([name], known):
            node.origin = mark.origin._replace(role="") if is_checkpoint else mark.origin
    for node in listed.nodes:
        node.origin = node.origin or unmarked


def _stack() -> tuple[Site, ...]:
    """Return the call's lines outside MLX, this plugin and the standard library, the nearest first.

    A function that has none, such as a layer of mlx.nn, gets the line that measures it.
    """
    frame: FrameType | None = sys._getframe()
    sites, is_inside = list[Site](), True
    while frame and (is_inside or not sites):
        code = frame.f_code
        if not is_passed_over(code.co_filename):
            # Python takes long to find a frame's line.
            if (place := (id(code), frame.f_lasti)) not in _sites:
                _sites[place] = site_at(code.co_filename, frame.f_lineno, code.co_qualname), code
            sites.append(_sites[place][0])
        elif code is _INVOKE:
            is_inside = False
        frame = frame.f_back
    return tuple(sites) or (Site("<unknown>", 0, "", ""),)


def site_at(filename: str, line: int, qualified_name: str) -> Site:
    source = linecache.getline(filename, line).strip()[:_SOURCE_CHARACTERS]
    # A comprehension has a frame of its own in some Python versions only.
    names = [name for name in qualified_name.split(".") if not name.endswith(("<locals>", "comp>", "expr>"))]
    return Site(_relative_path(filename), line, ".".join(names) or "<module>", source)


@functools.cache
def is_passed_over(filename: str) -> bool:
    """Return whether work in this file is its caller's."""
    if filename.startswith("<"):
        return filename.startswith("<frozen")
    path = Path(filename).resolve()
    if path.is_relative_to(_STANDARD_LIBRARY) and _INSTALLED.isdisjoint(path.parts):
        return True
    return path.is_relative_to(_MLX) or is_ours(filename)


@functools.cache
def is_ours(filename: str) -> bool:
    return Path(filename).resolve().is_relative_to(_PLUGIN)


@functools.cache
def _relative_path(filename: str) -> str:
    """Return a path that is the same in every checkout and installation, like "mlx_lm/models/llama.py"."""
    path = Path(filename).resolve()
    if not path.is_file():
        return path.name
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    # A folder without __init__.py may still be a package, or part of one.
    imported_from = {Path(entry).resolve() for entry in sys.path if entry}
    for folder in (root, *root.parents):
        if folder in imported_from:
            return path.relative_to(folder).as_posix()
        if not folder.name.isidentifier() or (folder / ".git").exists():
            break
    return path.relative_to(root).as_posix()
