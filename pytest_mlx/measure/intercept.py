"""Seeing every call into MLX, by whatever name it is made.

MLX's functions, methods, operators and transformed functions are instances of four C types, so replacing the
`__call__` of those types sees them all. Unlike a trace function, that leaves coverage and debuggers alone,
and costs nothing in Python that does not use MLX.
"""

import contextlib
import ctypes
import functools
import gc
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

__tracebackhide__ = True
# Gets the call that it replaces, then what that takes: MLX's function, its arguments and its keywords.
Hook = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
# Gets the arrays, and whether the caller waits for them. The evaluation takes place inside the context.
Observer = Callable[[list[mx.array], bool], contextlib.AbstractContextManager[None]]

TRANSFORMED: type = type(mx.grad(abs))  # what mx.compile, mx.grad, mx.vmap and mx.checkpoint return
_METHOD: type = type(mx.array.__add__)
_BOUND_METHOD: type = type(mx.array.__add__.__get__(mx))
_TYPES = (type(mx.add), _METHOD, _BOUND_METHOD, TRANSFORMED)
# They call a method or a function of MLX's unseen.
call_method: Callable[..., Any] = _METHOD.__call__
call_function: Callable[..., Any] = type(mx.add).__call__
ORIGINALS: dict[type, Any] = {kind: vars(kind).get("__call__") for kind in _TYPES}
_HELD_BY_A_GRADIENT = len(gc.get_referents(mx.grad(abs)))  # its type and its function
if _HELD_BY_A_GRADIENT > 2:  # in MLX 0.32.2 and before, also an inner function, whose call is no second one
    ORIGINALS[TRANSFORMED] = lambda outer, /, *args, **kwargs: call_function(
        gc.get_referents(outer)[1], *args, **kwargs
    )
elif type(ORIGINALS[TRANSFORMED]) is _METHOD:
    ORIGINALS[TRANSFORMED] = functools.partial(call_method, ORIGINALS[TRANSFORMED])
_COPY, _INIT, _SET_ITEM = mx.array.__copy__, mx.array.__init__, mx.array.__setitem__
_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_AS_BUFFER_OFFSET = object.__basicsize__ + 18 * _POINTER_BYTES  # of tp_as_buffer, which tp_flags follows
_IN_THE_WAY = 1 << 8 | 1 << 11  # Py_TPFLAGS_IMMUTABLETYPE and Py_TPFLAGS_HAVE_VECTORCALL
_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)

_EVALUATING_NAMES = """
    eval async_eval synchronize save savez savez_compressed save_safetensors save_gguf
    item tolist __bool__ __int__ __float__ __complex__ __index__ __bytes__ __repr__ __format__ __array__
    __dlpack__ __getstate__
"""
EVALUATING = {id((vars(mx) | vars(mx.array)).get(name)): name for name in _EVALUATING_NAMES.split()}
FOR_BUFFER = "for its buffer"  # beside an array that mx.eval gets because NumPy is about to read it
# Half of all calls ask for these, which no hook needs to see.
_DESCRIBING = {id(vars(mx.array)[name].fget) for name in ("shape", "dtype", "ndim", "size", "nbytes")}
_DESCRIBING |= {id(mx.Dtype.__eq__), id(mx.Dtype.__hash__)}
_CONTAINERS = (dict, list, tuple)
_LOOK_SECONDS, _MOST_LOOKS = 0.2, 150  # of a thread that is held back
observing: set[int] = set()  # the threads that are inside an observer, whose calls are ours


def can_intercept() -> bool:
    """Return whether this Python lays out a type as CPython 3.11 and later do, and MLX's are as expected."""
    return all(_flags(kind).value == kind.__flags__ and "__call__" in vars(kind) for kind in _TYPES)


def made_by(function: object, args: tuple[Any, ...], result: object) -> list[mx.array]:
    """Return the arrays that a call into MLX has made or changed."""
    return list(args[:1]) if function is _SET_ITEM or function is _INIT else leaves(result)


def hidden_copy(array: mx.array) -> mx.array:
    """Return a copy that no hook sees, nor the garbage collector, which would report it as a call's state."""
    copy: mx.array = call_method(_COPY, array)
    _hide_from_collector(copy)
    return copy


def is_transform(function: object) -> bool:
    return type(function) is TRANSFORMED or function is mx.vjp or function is mx.jvp


def is_gradient(function: object) -> bool:
    """A checkpoint looks like one. The other transformations hold their arguments too."""
    if type(function) is TRANSFORMED:
        return len(gc.get_referents(function)) == _HELD_BY_A_GRADIENT
    return function is mx.vjp


@contextlib.contextmanager
def intercepted(hook: Hook) -> Iterator[None]:
    """Make each call into MLX, on any thread, through `hook`. Do nothing unless can_intercept()."""
    with contextlib.ExitStack() as stack:
        if can_intercept() and not _calls[1:]:
            # Python skips `__call__` for a type that supports vectorcall, and mx.array() skips `__init__`.
            for kind in (*_TYPES, type(mx.array)):
                stack.callback(_set_flags, kind, kind.__flags__)
                _set_flags(kind, 0)
            for kind in _TYPES:
                stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
                kind.__call__ = _unbound if kind is _BOUND_METHOD else _hooked  # type: ignore[method-assign]
        _calls.append(functools.partial(hook, _calls[-1]))
        stack.callback(_calls.pop)
        yield


def _unhooked(function: Any, args: Any, kwargs: Any) -> Any:
    return ORIGINALS[type(function)](function, *args, **kwargs)


_calls: list[Callable[..., Any]] = [_unhooked]  # each passes one hook more than that before it


def _hooked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(function) in _DESCRIBING:
        return call_method(function, *args)
    return _calls[-1](function, args, kwargs)


def _unbound(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method.__func__(method.__self__, *args, **kwargs)


def _set_flags(kind: type, flags: int) -> None:
    """Set the two flags that stand in the way, and no other."""
    _flags(kind).value = _flags(kind).value & ~_IN_THE_WAY | flags & _IN_THE_WAY


def _flags(kind: type) -> ctypes.c_ulong:
    return ctypes.c_ulong.from_address(id(kind) + _AS_BUFFER_OFFSET + _POINTER_BYTES)


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Tell `observer` of every evaluation, on any thread. Evaluated work leaves the graph."""

    def hook(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if id(function) not in EVALUATING or threading.get_ident() in observing:
            return call(function, args, kwargs)
        observing.add(threading.get_ident())
        try:
            with observer(leaves([args, kwargs]), EVALUATING[id(function)] != "async_eval"):
                return call(function, args, kwargs)
        finally:
            observing.remove(threading.get_ident())

    with intercepted(hook), evaluating_buffers() if can_intercept() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def evaluating_buffers() -> Iterator[None]:
    """NumPy evaluates an array by asking a C slot for its buffer. Have that call mx.eval first."""
    procedures = ctypes.c_void_p.from_address(id(mx.array) + _AS_BUFFER_OFFSET)
    slot = ctypes.c_void_p.from_address(procedures.value or 0)
    original = slot.value or 0
    errors: list[BaseException] = []

    def get_buffer(array: mx.array, view: int, flags: int) -> int:
        try:
            mx.eval(array, FOR_BUFFER)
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
        for error in errors:
            if not isinstance(error, Exception):
                raise error


class OlderThreads:
    """The threads that the function did not start, such as a data loader."""

    def __init__(self) -> None:
        self.threads = set(threading.enumerate()) - {threading.current_thread()}
        self.released = threading.Event()
        self.use_mlx = self._awaited = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep them out of MLX, unless the function waits for one, which leaves the process idle."""
        try:
            with intercepted(self._hold) if self.threads else contextlib.nullcontext():
                yield
        finally:
            self.released.set()

    def _hold(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if threading.current_thread() in self.threads and not self._awaited:
            self.use_mlx = True
            for _ in range(_MOST_LOOKS):
                used = time.process_time()
                if self.released.wait(_LOOK_SECONDS):
                    return call(function, args, kwargs)
                if time.process_time() - used < _LOOK_SECONDS / 10 and observing <= {threading.get_ident()}:
                    break
            self._awaited = True
        return call(function, args, kwargs)


def leaves(tree: object) -> list[mx.array]:
    """Return the arrays in nested lists, tuples and dicts, as MLX's functions take and return them."""
    if isinstance(tree, mx.array):
        return [tree]
    found = []
    if isinstance(tree, _CONTAINERS):
        for part in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(part, mx.array):
                found.append(part)
            elif isinstance(part, _CONTAINERS):
                found += leaves(part)
    return found
