"""The objects that a value leads to. The garbage collector knows what each one holds, whatever its type."""

import functools
import gc
import itertools
import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx

Test = Callable[[Any], bool]
# Through these, everything in the process could be reached.
_OPAQUE = (type, types.ModuleType, types.FrameType, logging.Logger)
_STREAMS = {mx.Stream, getattr(mx, "ThreadLocalStream", mx.Stream)}  # MLX 0.31.0 lacks the second
_OPAQUE_PACKAGES = ("_pytest", "pluggy", "pytest_mlx", "asyncio")


def arrays_among(objects: Iterable[Any]) -> list[mx.array]:
    kinds = {mx.array, *mx.array.__subclasses__()}  # isinstance() would wake a lazy proxy
    return [one for one in objects if type(one) in kinds]


def find_arrays(root: object) -> list[mx.array]:
    """Return each array that `root` holds, in order. Functions are not looked into."""
    if type(root) is mx.array:
        return [root]
    return arrays_among(walk([root], {}, gc.is_tracked, lambda one: type(one) is not types.FunctionType))


def streams_among(objects: list[Any]) -> list[Any]:
    """Return the streams that these objects are or hold, as far as this thread may use them."""
    streams, holders = [], [objects, *objects]
    while holders:
        parts = gc.get_referents(*holders)
        streams += [one for one in parts if type(one) in _STREAMS]
        holders = list(itertools.filterfalse(gc.is_tracked, parts))  # as a dict of streams and text is
    return list(filter(_is_usable, {repr(stream): stream for stream in streams}.values()))


def _is_usable(stream: Any) -> bool:
    try:
        mx.eval(mx.zeros(2, stream=stream))
    except RuntimeError:
        return False
    return True


class Reach:
    """What a function and its arguments lead to. Drop it soon: it keeps replaced arrays alive.

    That includes the globals, and the attributes of modules and classes, that the project's own code names.
    By default it passes over what the collector does not track, such as a vocabulary, which holds no array.
    """

    def __init__(self, roots: list[Any], wanted: Test = gc.is_tracked, enters: Test = lambda _: True) -> None:
        self.objects: list[Any] = []
        self.variables: list[tuple[Any, str]] = []  # each owner is a function, a module or a class
        seen, names, owners = dict[int, object](), {"__call__"}, dict[Any, set[str]]()
        while roots:
            found, variables = list(walk(roots, seen, wanted, enters)), []
            for one in found:
                if type(one) is types.FunctionType and _is_own(one):
                    named = set(_names(one.__code__))
                    names |= named
                    variables += [(one, name) for name in sorted(named & one.__globals__.keys())]
                elif issubclass(type(one), type | types.ModuleType) and _is_own(one):
                    family = filter(_is_own, one.__mro__) if issubclass(type(one), type) else [one]
                    owners = {owner: set[str]() for owner in family} | owners
            # Which object an attribute is read from shows only at run time, so each name is tried on each.
            for owner, taken in owners.items():
                variables += [(owner, name) for name in sorted(names & namespace_of(owner).keys() - taken)]
                taken |= names
            self.objects += found
            self.variables += variables
            roots = [namespace_of(owner).get(name) for owner, name in variables]

    def arrays(self) -> list[mx.array]:
        return arrays_among(self.objects)


def namespace_of(owner: Any) -> Any:
    if type(owner) is types.FunctionType:
        return owner.__globals__
    # vars() would load a lazy module.
    return vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__")


def walk(roots: list[Any], seen: dict[int, object], wanted: Test, enters: Test) -> Iterator[Any]:
    """Yield depth first. `seen` holds its objects, or a later one could take a dead one's id."""
    stack = roots[::-1]
    while stack:
        one = stack.pop()
        kind: type = type(one)
        if id(one) in seen or (kind is dict and ("__builtins__" in one or "__spec__" in one)):
            continue  # the second is a module's globals
        seen[id(one)] = one
        yield one
        if kind is not mx.array and not _is_opaque(kind) and enters(one):
            parts = gc.get_referents(one)  # a sequence gives its last item first
            stack += filter(wanted, parts if issubclass(kind, list | tuple) else reversed(parts))


@functools.cache
def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES


def _is_own(code: Any) -> bool:
    """Return whether a function, class or module is the project's, and not an installed package's."""
    is_module = issubclass(type(code), types.ModuleType)
    name = str(namespace_of(code).get("__name__") if is_module else code.__module__)
    file = str(namespace_of(sys.modules[name]).get("__file__")) if sys.modules.get(name) else ""
    package = name.partition(".")[0]
    return not ("-packages" in file or package in sys.stdlib_module_names or package in ("mlx", "pytest_mlx"))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
