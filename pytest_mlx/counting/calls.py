"""Seeing every call into MLX, by whatever name it is made.

MLX's functions, methods, operators and transformed functions are instances of four C types, so replacing the
`__call__` of those types sees them all. Unlike a trace function, that leaves coverage and debuggers alone,
and costs nothing in Python that does not use MLX.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

Call = Callable[..., Any]  # takes the function, then its arguments

TRANSFORMED: type = type(mx.grad(abs))  # what mx.compile, mx.grad, mx.vmap and mx.checkpoint return
_METHOD: type = type(mx.array.__add__)
_TYPES = (type(mx.add), _METHOD, type(mx.array.__add__.__get__(mx)), TRANSFORMED)
call_method: Call = _METHOD.__call__  # calls a method of MLX's unseen
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # of tp_flags in a type object
_IN_THE_WAY = 1 << 8 | 1 << 11  # Py_TPFLAGS_IMMUTABLETYPE and Py_TPFLAGS_HAVE_VECTORCALL


def can_intercept() -> bool:
    """Return whether this Python lays out a type as CPython 3.11 and later do, and MLX's are as expected."""
    return all(_flags(kind).value == kind.__flags__ and "__call__" in vars(kind) for kind in _TYPES)


@contextlib.contextmanager
def intercepted(wrap: Callable[[Call], Call]) -> Iterator[Callable[[], None]]:
    """Make each call into MLX, on any thread, through `wrap(call)`. Yield a function that ends this early."""
    with contextlib.ExitStack() as stack:
        for kind in _TYPES if can_intercept() else ():
            original = vars(kind)["__call__"]
            stack.callback(_set_flags, kind, kind.__flags__)
            stack.callback(setattr, kind, "__call__", original)
            # Python skips `__call__` for a type that supports the vectorcall protocol.
            _set_flags(kind, 0)
            call = functools.partial(call_method, original) if type(original) is _METHOD else original
            kind.__call__ = wrap(call)  # type: ignore[method-assign]
        if can_intercept():  # likewise, mx.array() skips `__init__`
            stack.callback(_set_flags, type(mx.array), type(mx.array).__flags__)
            _set_flags(type(mx.array), 0)
        yield stack.close


def _set_flags(kind: type, flags: int) -> None:
    """Set the two flags that stand in the way, and no other."""
    _flags(kind).value = _flags(kind).value & ~_IN_THE_WAY | flags & _IN_THE_WAY


def _flags(kind: type) -> ctypes.c_ulong:
    return ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
