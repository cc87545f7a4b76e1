"""Putting back whatever a function can change in place, so that a second call starts where the first did."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import queue
import random
import sys
import threading
import types
import zlib
from array import ArrayType
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from pytest_mlx.counting.graph import names_of
from pytest_mlx.measure.arrays import PLAIN, attributes_of, parts_of
from pytest_mlx.measure.closures import NamedMembers, captured_by

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
_CONTAINERS = (dict, list, tuple, set, deque, bytearray, ChainMap, UserDict, UserList)
_HOLDERS = (*_CONTAINERS, types.SimpleNamespace, argparse.Namespace, threading.local, *_METHODS)
_MAX_COPIED_BYTES = 2**20  # of a NumPy array
_LEFT_ALONE = sys.stdlib_module_names | {"_pytest", "pluggy", "pytest_mlx"}  # queues, locks, loggers, ...


class Snapshot:
    """All that `roots` lead to, with the global random states. No MLX array's data is copied."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.objects: list[Any] = [list(roots)]
        self._resets: list[Callable[[], None]] = [
            functools.partial(_reseed, *mx.random.state),  # type: ignore[misc]
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
        ]
        seen, members = set[int](), NamedMembers()
        for one in filter(_is_state, self.objects):
            self._resets += _resets(one)
            groups = [list(parts) for _, parts in parts_of(one)]
            for read, captured in itertools.chain(captured_by(one), members.added_by(one)):
                groups.append(list(captured))
                self._resets += [
                    functools.partial(_rebind, key, value, functools.partial(read, one, key))
                    for key, value in groups[-1]
                    if type(key) is tuple  # a global, or an attribute of a module or class
                ]
            for parts in groups:
                found = {id(part): part for _, part in parts if type(part) not in PLAIN}
                self.objects += [part for key, part in found.items() if key not in seen]
                seen.update(found)
        self._resets += filter(None, map(_hidden_reset, self.objects))
        self._arrays = [one for one in self.objects if type(one) is mx.array]
        self._values = [copy.copy(one) for one in self._arrays]

    @property
    def can_rewind(self) -> bool:
        return not any(map(_is_used_up, self.objects))

    def checksums(self) -> list[int]:
        """Of the NumPy arrays that are too large to be put back."""
        writable = (one for one in self.objects if type(one) is np.ndarray and one.flags.writeable)
        return [zlib.crc32(one.tobytes()) for one in writable if one.nbytes > _MAX_COPIED_BYTES]

    def restore(self) -> None:
        for reset in self._resets:
            reset()
        names = names_of([*self._arrays, *self._values])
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
    if kind is np.ndarray and one.flags.writeable and one.nbytes <= _MAX_COPIED_BYTES:
        return functools.partial(_copy_back, one, one.copy())
    return None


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
    if (attributes := attributes_of(one)) is not None:
        yield functools.partial(_refill, attributes, _contents(attributes))
    for cell in one.__closure__ or () if kind is types.FunctionType else ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
    for base in kind.__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not set yet
                    yield functools.partial(slot.__set__, one, slot.__get__(one))


def _rebind(variable: tuple[Any, ...], value: object, read: Callable[[], object]) -> None:
    owner, name = variable
    if read() is value:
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
