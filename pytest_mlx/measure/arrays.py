"""Finding the arrays in whatever a function takes or returns. mx.eval sees only lists, tuples and dicts."""

import copy
import dataclasses
import functools
import inspect
import io
import itertools
import logging
import operator
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import mlx.core as mx

from pytest_mlx.counting.graph import UnreadableError, list_operations, names_of
from pytest_mlx.measure.event_loop import complete, is_async

MAX_GENERATED_ITEMS = 1_000_000
PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
# Through these, everything in the process could be reached.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType, logging.Logger)
_OPAQUE_PACKAGES = ("_pytest", "pluggy", "pytest_mlx", "asyncio")
_COLLECTIONS: tuple[Any, ...] = (set, frozenset, type({}.values()), type({}.items()))
_MAX_DRAINED_DEPTH = 32

Reader = Callable[[Any, Any], Any]  # gives a holder's part by its key
Parts = Iterator[tuple[Reader, Iterable[tuple[Any, object]]]]  # groups of (key, part)


def find_arrays(root: object, skipped: Container[int] = ()) -> list[mx.array]:
    """Each array under `root` once, less those under an object with a skipped id."""
    if type(root) is mx.array:
        return [root]
    arrays, queue = [], [root]
    seen: dict[int, object] = {}  # held, or a later object could take a dead one's id
    for one in queue:
        if type(one) in PLAIN or id(one) in seen or id(one) in skipped:
            continue
        seen[id(one)] = one
        if isinstance(one, mx.array):
            arrays.append(one)
        else:
            queue += [part for _, parts in parts_of(one) for _, part in parts]
    return arrays


def parts_of(one: Any) -> Parts:
    """An object's items and attributes, and how to read each again. No property is run."""
    kind: Any = type(one)
    if _is_opaque(kind):
        return
    if issubclass(kind, dict):
        yield dict.get, dict.items(one)
    elif kind is types.MappingProxyType:
        yield operator.getitem, one.items()
    elif issubclass(kind, list | tuple | deque):
        yield operator.getitem, enumerate(one)
    elif issubclass(kind, _COLLECTIONS):
        yield _read_all, [(None, list(one))]
    if (attributes := attributes_of(one)) is not None:
        yield read_attribute, attributes.items()
    if slots := _slots(kind):
        yield _read_slot, [(slot, _read_slot(one, slot)) for slot in slots]


def attributes_of(one: object) -> Any:
    """Its __dict__, or None."""
    if issubclass(type(one), threading.local):
        return threading.local.__getattribute__(one, "__dict__")  # type: ignore[arg-type]
    try:
        return object.__getattribute__(one, "__dict__") if type(one).__dictoffset__ else None
    except AttributeError:  # a C type, such as TypeVar, may have one that it does not show
        return None


def read_attribute(one: object, name: str) -> object:
    return attributes_of(one)[name]


def _read_all(one: Iterable[object], _: None) -> list[object]:
    return list(one)


def _read_slot(one: object, slot: Any) -> object:
    try:
        return slot.__get__(one)
    except AttributeError:  # not set yet
        return None


@functools.cache
def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES


@functools.cache
def _slots(kind: type) -> list[Any]:
    members = (one for base in kind.__mro__ if "__slots__" in vars(base) for one in vars(base).values())
    return [one for one in members if isinstance(one, types.MemberDescriptorType)]


def drain(value: Any) -> Any:
    """`value` with each iterator in it run into a list and each coroutine awaited; itself if it has none."""
    done: dict[int, tuple[object, object]] = {}  # by id: the original, held, and what it became

    def drained(one: Any, depth: int) -> Any:
        if type(one) is mx.array or type(one) in PLAIN or depth > _MAX_DRAINED_DEPTH:
            return one
        if id(one) not in done:
            done[id(one)] = one, one  # for a link back to it
            done[id(one)] = one, _drained(one, lambda part: drained(part, depth + 1), outermost=not depth)
        return done[id(one)][1]

    try:
        return drained(value, 0)
    finally:
        done.clear()  # the closure is a cycle, and would hold the arrays until the collector ran


def _drained(value: Any, drain_part: Callable[[Any], Any], outermost: bool) -> Any:
    # A future inside a result belongs to whoever made it.
    if is_async(value) and (outermost or inspect.iscoroutine(value) or inspect.isasyncgen(value)):
        return drain_part(complete(value, MAX_GENERATED_ITEMS)[0])
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        items = list(itertools.islice(value, MAX_GENERATED_ITEMS + 1))
        if len(items) > MAX_GENERATED_ITEMS:
            raise ValueError(f"the function returned a generator of over {MAX_GENERATED_ITEMS:,} items")
        return drain_part(items)
    if isinstance(value, list | tuple):
        parts: dict[Any, Any] = dict(enumerate(value))
    elif type(value) in (dict, OrderedDict, defaultdict):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := drain_part(old)) is not old}
    return _rebuilt(value, parts, changed) if changed else value


def _rebuilt(value: Any, parts: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))((parts | changed).values())
    if isinstance(value, dict):
        return parts | changed
    value = copy.copy(value)
    for name, new in changed.items():
        object.__setattr__(value, name, new)  # the dataclass may be frozen
    return value


def pending_operations(arrays: list[mx.array]) -> int:
    """How many operations have still to run for these arrays; one each if MLX's graph cannot be read."""
    try:
        return len(list_operations(arrays).nodes) if arrays else 0
    except UnreadableError:
        return len(arrays)


def pending_arrays(arrays: list[mx.array]) -> list[mx.array]:
    """Those that are not computed yet; all of them if MLX's graph cannot be read."""
    try:
        return (
            list(itertools.compress(arrays, (pending for _, pending in names_of(arrays)))) if arrays else []
        )
    except UnreadableError:
        return arrays
