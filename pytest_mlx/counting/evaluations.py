"""Seeing each evaluation that a function starts, since evaluated work leaves the graph."""

import contextlib
import ctypes
import functools
import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

# Gets the arrays, and whether the caller waits for them. The evaluation takes place inside the context.
Observer = Callable[[list[mx.array], bool], contextlib.AbstractContextManager[None]]

_FUNCTIONS = "eval async_eval synchronize save savez savez_compressed save_safetensors save_gguf"
_METHODS = """
    item tolist __bool__ __int__ __float__ __complex__ __index__ __bytes__ __repr__ __format__ __array__
    __dlpack__ __getstate__ __buffer__
"""
_MODULE_AND_ARGUMENT = 2  # references
_observers: list[Observer] = []  # shared, since a function may keep a wrapper from an earlier count
_busy = threading.local()  # one way to evaluate may call another


class _Hidden(list[Callable[..., Any]]):
    """Searches do not look into the objects of this package."""


def _wrapped(original: Callable[..., Any], waits: bool = True) -> Callable[..., Any]:
    # Not in the closure itself, where replaced() or the search for a function's inputs would find it.
    hidden = _Hidden([original])

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if getattr(_busy, "now", False) or not _observers:
            return hidden[0](*args, **kwargs)
        _busy.now = True
        try:
            leaves: Any = tree_flatten([args, kwargs])
            with _observers[-1]([one for _, one in leaves if isinstance(one, mx.array)], waits):
                return hidden[0](*args, **kwargs)
        finally:
            _busy.now = False

    return wrapper


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Tell `observer` of every evaluation on any thread. MLX is as it was afterwards."""
    with contextlib.ExitStack() as stack:
        for name in _FUNCTIONS.split():
            stack.enter_context(replaced(mx, name, functools.partial(_wrapped, waits=name != "async_eval")))
        for name in filter(vars(mx.array).__contains__, _METHODS.split()):
            stack.callback(setattr, mx.array, name, vars(mx.array)[name])
            setattr(mx.array, name, _wrapped(vars(mx.array)[name]))
        if sys.version_info < (3, 12):
            stack.enter_context(_before_each_buffer())
        _observers.append(observer)
        stack.callback(_observers.pop)
        yield


@contextlib.contextmanager
def replaced(module: types.ModuleType, name: str, substitute: Callable[[Any], object]) -> Iterator[None]:
    """Rebind a function in every namespace and closure, to cover `from mlx.core import eval`."""
    # A search of the whole heap is slow, and usually only the module holds the function.
    elsewhere = sys.getrefcount(getattr(module, name)) > _MODULE_AND_ARGUMENT
    gc.unfreeze()  # a frozen object is hidden from that search
    holders = [vars(module), *(gc.get_referrers(getattr(module, name)) if elsewhere else ())]
    old = getattr(module, name)
    new = substitute(old)
    with contextlib.ExitStack() as stack:
        for holder in holders:
            if type(holder) is dict:
                for key in [key for key, value in list(holder.items()) if value is old]:
                    stack.callback(holder.__setitem__, key, old)
                    holder[key] = new
            elif type(holder) is types.CellType:
                stack.callback(setattr, holder, "cell_contents", old)
                holder.cell_contents = new
        yield


_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_TP_AS_BUFFER = 20  # its place among the pointers of a type object


@contextlib.contextmanager
def _before_each_buffer() -> Iterator[None]:
    """NumPy evaluates an array by asking for its buffer. Python 3.11 has no __buffer__, only a C slot."""
    procedures = ctypes.c_void_p.from_address(id(mx.array) + _TP_AS_BUFFER * ctypes.sizeof(ctypes.c_void_p))
    slot = ctypes.c_void_p.from_address(procedures.value or 0)
    original = slot.value or 0
    errors: list[BaseException] = []

    def get_buffer(array: mx.array, view: int, flags: int) -> int:
        try:
            mx.eval(array)  # by name: a callback outlives the count, and must not hold the wrapper
            return int(_GetBuffer(original)(array, view, flags))
        except BaseException as error:  # none can pass through C
            errors.append(error)
            return -1

    callback = _GetBuffer(get_buffer)
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = original
        if interrupts := [one for one in errors if not isinstance(one, Exception)]:
            raise interrupts[0]
