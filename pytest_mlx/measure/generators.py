"""Running the generators and coroutines in a function's result, whose work has not begun."""

import copy
import dataclasses
import inspect
import io
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from pytest_mlx.measure.event_loop import Loop, complete, is_async

MAX_GENERATED_ITEMS = 1_000_000
PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_MAX_DRAINED_DEPTH = 32


def drain(value: Any, loop: Loop | None = None) -> Any:
    """`value` with each iterator in it run into a list and each coroutine awaited; itself if it has none."""
    done: dict[int, tuple[object, object]] = {}  # by id: the original, held, and what it became

    def drained(one: Any, depth: int) -> Any:
        if type(one) is mx.array or type(one) in PLAIN or depth > _MAX_DRAINED_DEPTH:
            return one
        if id(one) not in done:
            done[id(one)] = one, one  # for a link back to it
            done[id(one)] = one, _drained(one, lambda part: drained(part, depth + 1), not depth, loop)
        return done[id(one)][1]

    try:
        return drained(value, 0)
    finally:
        done.clear()  # the closure is a cycle, and would hold the arrays until the collector ran


def _drained(value: Any, drain_part: Callable[[Any], Any], outermost: bool, loop: Loop | None) -> Any:
    # A future inside a result belongs to whoever made it.
    if is_async(value) and (outermost or inspect.iscoroutine(value) or inspect.isasyncgen(value)):
        return drain_part(complete(value, MAX_GENERATED_ITEMS, paused=loop)[0])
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
