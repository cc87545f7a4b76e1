"""Whatever a function can reach and change in place, and a way to put it back."""

import contextlib
import copy
import functools
import gc
import io
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx

from vllm_mlx.measure.counting import evaluations
from vllm_mlx.measure.counting.graph import UnreadableError, names_of

MAX_OBJECTS = 200_000
_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_HOLDERS = (types.CellType, types.MethodType, types.GeneratorType, types.SimpleNamespace, functools.partial)
# Their objects lead to everything in the process, and other threads change them.
_FOREIGN = sys.stdlib_module_names | {"_pytest", "pluggy", "pytest_benchmark"}


def within_reach(roots: Iterable[object]) -> list[Any]:
    """The objects under `roots`, through attributes, items, closures and the globals that functions name."""
    found: dict[int, object] = {}
    queue = deque(roots)
    while queue:
        one = queue.popleft()
        if type(one) not in _PLAIN and id(one) not in found:
            found[id(one)] = one
            queue += _parts(one)
        if len(found) > MAX_OBJECTS:
            raise UnreadableError(f"all work, as the function can reach over {MAX_OBJECTS:,} objects")
    return list(found.values())


def _parts(one: Any) -> Iterable[object]:
    if type(one) is types.FunctionType:
        if one.__globals__ is vars(evaluations):
            return ()  # a wrapper of ours
        if _is_foreign(one.__globals__.get("__name__")):
            return one.__closure__ or ()  # a decorator's, which holds the user's function
        named = map(one.__globals__.get, _global_names(one.__code__))
        return [one.__defaults__, one.__kwdefaults__, one.__dict__, *(one.__closure__ or ()), *named]
    if not _is_open(one):
        return ()
    attributes = _attributes(one)  # first: asking for them moves them into a dict
    return [attributes, *gc.get_referents(one)]


def _is_open(one: object) -> bool:
    kind = type(one)
    if kind is mx.array or issubclass(kind, type | types.ModuleType):
        return False
    return issubclass(kind, _CONTAINERS + _HOLDERS) or not _is_foreign(kind.__module__)


def _is_foreign(module: object) -> bool:
    return str(module).partition(".")[0] in _FOREIGN


def _attributes(one: object) -> dict[str, object] | None:
    return object.__getattribute__(one, "__dict__") if type(one).__dictoffset__ else None


def _global_names(code: types.CodeType) -> list[str]:
    inner = (name for one in code.co_consts if type(one) is types.CodeType for name in _global_names(one))
    return [*code.co_names, *inner]


class Snapshot:
    """These objects as they are now, with MLX's and Python's random state. No array's data is copied."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects
        self._arrays = [one for one in (*objects, *mx.random.state) if type(one) is mx.array]  # type: ignore[misc]
        self._values = [copy.copy(one) for one in self._arrays]
        self._resets = [reset for one in (*objects, mx.random.state) for reset in _resets(one)]
        self._random = random.getstate()

    @property
    def can_rewind(self) -> bool:
        return not any(
            issubclass(type(one), Iterator) and not issubclass(type(one), io.IOBase) for one in self.objects
        )

    def restore(self) -> None:
        for reset in self._resets:
            reset()
        random.setstate(self._random)
        names = names_of([*self._arrays, *self._values])
        for array, value, now, then in zip(
            self._arrays, self._values, names, names[len(self._arrays) :], strict=False
        ):
            if now != then:
                array[()] = value


def _resets(one: Any) -> Iterator[Callable[[], None]]:
    """Each puts back one part of `one`."""
    kind: Any = type(one)
    if kind is types.FunctionType:
        if not _is_foreign(one.__globals__.get("__name__")):
            for name in filter(one.__globals__.__contains__, _global_names(one.__code__)):
                yield functools.partial(one.__globals__.__setitem__, name, one.__globals__[name])
        return
    if not _is_open(one):
        return
    if issubclass(kind, dict | list | deque | set):
        yield functools.partial(_refill, one, _contents(one))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not assigned yet
            yield functools.partial(setattr, one, "cell_contents", one.cell_contents)
    for base in kind.__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not set yet
                    yield functools.partial(slot.__set__, one, slot.__get__(one))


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
