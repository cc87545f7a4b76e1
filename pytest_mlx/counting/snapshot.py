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

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
_MEMBERS = (property, classmethod, staticmethod, types.CellType)
_CONTAINERS = (dict, list, tuple, set, deque, bytearray, ChainMap, UserDict, UserList, types.MappingProxyType)
_HOLDERS = (*_CONTAINERS, *_METHODS, *_MEMBERS, types.SimpleNamespace, argparse.Namespace, threading.local)
_MAX_COPIED_BYTES = 2**20  # of a NumPy array
_LEFT_ALONE = sys.stdlib_module_names | {"_pytest", "pluggy", "pytest_mlx"}  # queues, locks, loggers, ...


class Snapshot:
    """All that `roots` lead to, with the global random states. No MLX array's data is copied."""

    def __init__(self, roots: list[Any]) -> None:
        reach = Reach(roots, wanted=lambda one: type(one) not in PLAIN, enters=_is_state)
        self.objects = reach.objects
        self._resets: list[Callable[[], None]] = [
            functools.partial(_reseed, *mx.random.state),  # type: ignore[misc]
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
            *(reset for one in filter(_is_state, self.objects) for reset in _resets(one)),
            *filter(None, map(_hidden_reset, self.objects)),
        ]
        for owner, name in reach.variables:
            self._resets.append(functools.partial(_rebind, owner, name, namespace_of(owner)[name]))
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
        writable = (one for one in self.objects if _is_writable(one))
        return [zlib.crc32(one.tobytes()) for one in writable if one.nbytes > _MAX_COPIED_BYTES]

    def restore(self) -> None:
        for reset in self._resets:
            reset()
        names = Listing([*self._arrays, *self._values]).roots
        for position, (array, value) in enumerate(zip(self._arrays, self._values, strict=True)):
            if names[position] != names[len(self._arrays) + position]:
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


def _hidden_reset(one: Any) -> Callable[[], None] | None:
    """For state that is kept in C, where no attribute shows it."""
    kind = type(one)
    if kind is random.Random:
        return functools.partial(one.setstate, one.getstate())
    if kind is np.random.RandomState:
        return functools.partial(one.set_state, one.get_state(legacy=False))
    if kind is np.random.Generator:
        return functools.partial(setattr, one.bit_generator, "state", one.bit_generator.state)
    if kind is ArrayType:
        return functools.partial(one.__setitem__, slice(None), one[:])
    if _is_writable(one) and one.nbytes <= _MAX_COPIED_BYTES:
        return functools.partial(_copy_back, one, one.copy())
    return None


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


def _resets(one: Any) -> Iterator[Callable[[], None]]:
    """Each puts back one part of `one`."""
    kind = type(one)
    if issubclass(kind, type | types.ModuleType):
        return
    if issubclass(kind, dict | list | deque | set | bytearray):
        yield functools.partial(_refill, one, _contents(one))
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):  # a C type, such as TypeVar, may not show its own
            attributes = object.__getattribute__(one, "__dict__")
            yield functools.partial(_refill, attributes, _contents(attributes))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            yield functools.partial(setattr, one, "cell_contents", one.cell_contents)
    for base in kind.__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not set yet
                    yield functools.partial(slot.__set__, one, slot.__get__(one))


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
