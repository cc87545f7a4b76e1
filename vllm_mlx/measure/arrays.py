"""Finding the arrays in whatever a function takes or returns. mx.eval sees only lists, tuples and dicts."""

import copy
import dataclasses
import functools
import inspect
import io
import itertools
import logging
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import mlx.core as mx

MAX_GENERATED_ITEMS = 1_000_000
_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
# Through these, everything in the process could be reached.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType, logging.Logger)
_SEQUENCES: tuple[Any, ...] = (list, tuple, set, frozenset, deque, type({}.values()), type({}.items()))


def find_arrays(root: object, skipped: Container[int] = ()) -> list[mx.array]:
    if type(root) is mx.array:
        return [root]
    return [one for one in reachable(root, skipped) if isinstance(one, mx.array)]


def barren_parts(root: object) -> dict[int, object]:
    """By id, the objects under `root` from which no array can be reached."""
    objects = {id(one): one for one in reachable(root)}
    holders = defaultdict(list)
    for key, one in objects.items():
        for part in _parts(one):
            holders[id(part)].append(key)
    fruitful = [key for key, one in objects.items() if isinstance(one, mx.array)]
    while fruitful:
        if objects.pop(key := fruitful.pop(), None) is not None:
            fruitful += holders[key]
    return objects


def reachable(root: object, skipped: Container[int] = ()) -> Iterator[object]:
    """Each object under `root` once, the nearest first, less those with a skipped id. No property is run."""
    seen: dict[int, object] = {}  # held, or a later object could take a dead one's id
    queue = deque([root])
    while queue:
        one = queue.popleft()
        if type(one) in _PLAIN or id(one) in seen or id(one) in skipped:
            continue
        seen[id(one)] = one
        yield one
        queue.extend(_parts(one))


def _parts(one: Any) -> Iterable[object]:
    kind: Any = type(one)
    if kind is mx.array or issubclass(kind, _OPAQUE):
        return ()
    parts: list[object] = []
    if issubclass(kind, dict):
        parts += dict.values(one)
    elif kind is types.MappingProxyType:
        parts += one.values()
    elif issubclass(kind, _SEQUENCES):
        parts += one
    if kind.__dictoffset__:
        parts += object.__getattribute__(one, "__dict__").values()
    for slot in _slots(kind):
        try:
            parts.append(slot.__get__(one))
        except AttributeError:  # not set yet
            continue
    return parts


@functools.cache
def _slots(kind: type) -> list[Any]:
    members = (one for base in kind.__mro__ if "__slots__" in vars(base) for one in vars(base).values())
    return [one for one in members if isinstance(one, types.MemberDescriptorType)]


def bound_state(fn: Callable[..., object]) -> list[object]:
    """What a callable passes to itself: a method's object, a partial's arguments, a module's parameters."""
    if isinstance(fn, functools.partial):
        return [*bound_state(fn.func), *fn.args, *fn.keywords.values()]
    return [fn.__self__] if inspect.ismethod(fn) else [fn]


def captured(fn: Callable[..., object]) -> list[object]:
    """The closure, defaults and globals that a function names."""
    fn = fn.func if isinstance(fn, functools.partial) else fn
    if not isinstance(fn, types.FunctionType):
        return []
    values = [fn.__defaults__, *(fn.__globals__.get(name) for name in fn.__code__.co_names)]
    for cell in fn.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return values


def drain(value: Any, depth: int = 8) -> Any:
    """`value` with each iterator in it run into a list; the same object if it holds none."""
    if type(value) is mx.array or type(value) in _PLAIN or not depth:
        return value
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        items = list(itertools.islice(value, MAX_GENERATED_ITEMS + 1))
        if len(items) > MAX_GENERATED_ITEMS:
            raise ValueError(f"the function returned a generator of over {MAX_GENERATED_ITEMS:,} items")
        return drain(items, depth)
    if isinstance(value, list | tuple):
        parts: dict[Any, Any] = dict(enumerate(value))
    elif type(value) in (dict, OrderedDict, defaultdict):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := drain(old, depth - 1)) is not old}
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
    """How many operations have still to run for these arrays."""
    graph = io.StringIO()
    if arrays:
        mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count("shape=rectangle")
