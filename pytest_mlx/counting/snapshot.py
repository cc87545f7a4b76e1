"""Putting back whatever a function can change in place, so that a second call starts where the first did."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import io
import queue
import random
import sys
import threading
import types
import zlib
from array import ArrayType
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from pytest_mlx.measure.generators import PLAIN
from pytest_mlx.measure.graph import Listing
from pytest_mlx.measure.reach import Reach, namespace_of

# The standard library's types that hold a user's state.
_HOLDERS = (
    dict, list, tuple, set, deque, bytearray, ChainMap, UserDict, UserList, types.MappingProxyType,
    types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial,
    property, classmethod, staticmethod, types.CellType,
    types.SimpleNamespace, argparse.Namespace, threading.local,
)  # fmt: skip
_MAX_COPIED_BYTES = 2**20  # of a NumPy array
_LEFT_ALONE = sys.stdlib_module_names | {"_pytest", "pluggy", "pytest_mlx"}  # queues, locks, loggers, ...


class Snapshot:
    """All that `roots` lead to, with the global random states. No MLX array's data is copied."""

    def __init__(self, roots: list[Any]) -> None:
        reach = Reach(roots, wanted=lambda one: type(one) not in PLAIN, enters=_is_state)
        self.objects = reach.objects
        self._undo = contextlib.ExitStack()
        self._undo.callback(_reseed, *mx.random.state)  # type: ignore[misc]
        self._undo.callback(random.setstate, random.getstate())
        self._undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for one in self.objects:
            _save_hidden_state(one, self._undo.callback)
            if _is_state(one) and not issubclass(type(one), type | types.ModuleType):
                _save_parts(one, self._undo.callback)
        for owner, name in reach.variables:
            self._undo.callback(_rebind, owner, name, namespace_of(owner)[name])
        self._arrays = reach.arrays()
        self._values = [copy.copy(one) for one in self._arrays]
        self._can_be_used_up = any(map(_is_used_up, self.objects))  # a call may close a file
        self._first_checksums = self._checksums()

    def obstacle(self) -> str | None:
        """Return what another call from this state might do that cannot be undone."""
        if self._can_be_used_up:
            return "advance an iterator, queue or file"
        if self._checksums() != self._first_checksums:
            return "write to a large NumPy array again"
        return None

    def _checksums(self) -> list[int]:
        """Of the NumPy arrays that are too large to be put back."""
        writable = filter(_is_writable, self.objects)
        return [zlib.crc32(one.tobytes()) for one in writable if one.nbytes > _MAX_COPIED_BYTES]

    def restore(self) -> None:
        """Call this once at most."""
        self._undo.close()
        names = Listing(self._arrays + self._values).roots
        for array, value, name, old in zip(
            self._arrays, self._values, names, names[len(self._arrays) :], strict=False
        ):
            if name != old:
                array[()] = value


def _reseed(key: mx.array) -> None:
    """MLX's random state cannot be assigned, but a seed is the two halves of the key."""
    high, low = np.asarray(key).tolist()
    mx.random.seed(high << 32 | low)


def _is_used_up(one: Any) -> bool:
    """Whether reading from `one` takes something that cannot be put back."""
    if issubclass(type(one), io.IOBase):
        return not one.closed and one.readable() and one is not sys.stdout and one is not sys.stderr
    return issubclass(type(one), Iterator | queue.Queue | queue.SimpleQueue)


def _save_hidden_state(one: Any, on_restore: Callable[..., object]) -> None:
    """For state that is kept in C, where no attribute shows it."""
    kind = type(one)
    if kind in (random.Random, np.random.RandomState) or issubclass(kind, np.random.BitGenerator):
        on_restore(one.__setstate__, one.__getstate__())
    elif kind is ArrayType:
        on_restore(one.__setitem__, slice(None), one[:])
    elif _is_writable(one) and one.nbytes <= _MAX_COPIED_BYTES:
        on_restore(_copy_back, one, one.copy())


def _is_writable(one: Any) -> bool:
    return issubclass(type(one), np.ndarray) and bool(one.flags.writeable)


def _copy_back(array: np.ndarray, saved: np.ndarray) -> None:
    if array.shape == saved.shape and array.tobytes() != saved.tobytes():
        array[...] = saved


def _is_state(one: Any) -> bool:
    kind = type(one)
    module = one.__module__ if kind is types.FunctionType else kind.__module__
    holds = issubclass(kind, _HOLDERS) or dataclasses.is_dataclass(kind)
    return holds or str(module).partition(".")[0] not in _LEFT_ALONE


def _save_parts(one: Any, on_restore: Callable[..., object]) -> None:
    kind = type(one)
    if issubclass(kind, dict | list | deque | set | bytearray):
        on_restore(_refill, one, _contents(one))
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):  # a C type, such as TypeVar, may not show its own
            attributes = object.__getattribute__(one, "__dict__")
            on_restore(_refill, attributes, _contents(attributes))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            on_restore(setattr, one, "cell_contents", one.cell_contents)
    for base in kind.__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not set yet
                    on_restore(slot.__set__, one, slot.__get__(one))


def _rebind(owner: Any, name: str, value: object) -> None:
    if namespace_of(owner).get(name) is value:
        return
    if type(owner) is types.FunctionType:
        owner.__globals__[name] = value
    else:
        setattr(owner, name, value)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
