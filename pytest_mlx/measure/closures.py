"""What a callable can reach without being given it: its closure, its defaults and the globals it names."""

import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_mlx.measure.arrays import Parts

_LIBRARIES = sys.stdlib_module_names | {"mlx", "numpy", "_pytest", "pluggy", "pytest_mlx"}


def bound_state(fn: object) -> list[object]:
    """What a callable passes to itself: a method's object, a partial's arguments, a module's parameters."""
    if isinstance(fn, functools.partial):
        return [*bound_state(fn.func), *fn.args, *fn.keywords.values()]
    return [fn.__self__] if inspect.ismethod(fn) else [fn]


def captured_by(one: Any) -> Parts:
    """As arrays.parts_of(), for what `one` captures; nothing unless it is callable."""
    if not callable(one):
        return
    kind = type(one)
    if kind is types.FunctionType:
        yield from _attributes(one, "__defaults__", "__kwdefaults__")
        cells = [(index, _read_cell(one, index)) for index in range(len(one.__closure__ or ()))]
        yield _read_cell, cells
        variables = _named_variables(one, [value for _, value in cells])
        yield _read_variable, [(variable, _read_variable(one, variable)) for variable in variables]
    elif kind is types.MethodType:
        yield from _attributes(one, "__self__", "__func__")
    elif kind in (types.BuiltinMethodType, types.MethodWrapperType):  # such as a list's append
        yield from _attributes(one, "__self__")
    elif issubclass(kind, functools.partial):
        yield from _attributes(one, "func", "args", "keywords")
    elif kind.__module__ == "mlx.core":  # what mx.compile and mx.grad return shows its parts only this way
        yield _read_referent, enumerate(gc.get_referents(one))
    elif not issubclass(kind, type):
        variables = _members(kind, {"__call__"})
        yield _read_variable, [(variable, _read_variable(one, variable)) for variable in variables]


class NamedMembers:
    """The methods and class attributes that a search's functions may use, as in `self.update()`.

    Which object an attribute is read from shows only at run time, so each name is tried on each class.
    """

    def __init__(self, met: Iterable[object] = ()) -> None:
        self._names: set[str] = set()
        self._kinds = dict.fromkeys(map(type, met))

    def added_by(self, one: Any) -> Parts:
        """As captured_by(), for those that come into reach once `one` has been met."""
        kind = type(one)
        if kind is types.FunctionType:
            kinds, names = list(self._kinds), set(_names(one.__code__)) - self._names
            self._names |= names
        elif kind not in self._kinds:
            kinds, names = [kind], self._names
            self._kinds[kind] = None
        else:
            return
        owners = (owner for kind in kinds for owner in _own_classes(kind)) if names else ()
        variables = [(owner, name) for owner in owners for name in sorted(names & vars(owner).keys())]
        yield _read_variable, [(variable, _read_variable(one, variable)) for variable in variables]


@functools.cache
def _own_classes(kind: type) -> list[type]:
    """Less those of libraries whose classes hold no state of the user's."""
    return [one for one in kind.__mro__ if str(one.__module__).partition(".")[0] not in _LIBRARIES]


def _named_variables(fn: types.FunctionType, enclosed: list[object]) -> list[tuple[object, str]]:
    """Its globals, and what it names of the modules and classes that it uses, as in `training.step(x)`."""
    names = set(_names(fn.__code__))
    variables: list[tuple[object, str]] = [(fn, name) for name in sorted(names & fn.__globals__.keys())]
    values, seen = [*enclosed, *(fn.__globals__[name] for _, name in variables)], set()
    for value in values:
        owner = value if issubclass(type(value), type | types.ModuleType) else type(value)
        if id(owner) not in seen:
            seen.add(id(owner))
            members = _members(owner, names)
            variables += members
            if owner is value:
                values += [_read_variable(fn, member) for member in members]
    return variables


def _members(owner: Any, names: set[str]) -> list[tuple[object, str]]:
    owners = owner.__mro__ if issubclass(type(owner), type) else [owner]
    return [(one, name) for one in owners for name in sorted(names & _namespace(one).keys())]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _namespace(owner: Any) -> Any:
    if type(owner) is types.FunctionType:
        return owner.__globals__
    # vars() would load a lazy module.
    return vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__")


def _attributes(one: object, *names: str) -> Parts:
    yield getattr, [(name, getattr(one, name)) for name in names]


def _read_cell(fn: Any, index: int) -> object:
    try:
        return fn.__closure__[index].cell_contents
    except ValueError:  # not assigned yet
        return None


def _read_variable(_: object, variable: tuple[object, str]) -> object:
    value = _namespace(variable[0]).get(variable[1])
    if type(value) is property:
        return value.fget
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def _read_referent(one: object, index: int) -> object:
    return gc.get_referents(one)[index]
