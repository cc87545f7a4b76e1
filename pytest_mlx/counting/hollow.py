"""Running MLX code without computing its large arrays.

To evaluate a large array, or one that depends on a large one, is to make it hollow: it keeps its shape and
type, loses its graph, and holds one made-up number. Small arrays get their real values, which steer Python.
"""

import contextlib
import gc
import operator
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from pytest_mlx.counting.lines import LineTracer
from pytest_mlx.counting.work import VIEWS
from pytest_mlx.measure.graph import Graph, Listing, pending_arrays, settled
from pytest_mlx.measure.intercept import (
    EVALUATING,
    FOR_BUFFER,
    TRANSFORMED,
    call_function,
    call_method,
    evaluating_buffers,
    hidden_copy,
    intercepted,
    is_transform,
    leaves,
    made_by,
    observing,
)

__tracebackhide__ = True
_REAL = -1
_SMALL_BYTES, _MOST_READ_BYTES = 2**20, 2**30
_GUESS = operator.attrgetter("guess")
_MOST_VIEWS = 4  # in a row
_CHOICES = {id(mx.argmax), id(mx.array.argmax), id(mx.random.categorical)}
_VIEWS = VIEWS - {"Depends", "Contiguous"}  # one stands for a kernel, and the other frees a slice's base
_IN_ORDER = _VIEWS - {"Transpose", "Broadcast"}  # a reshape of those two copies
_SLICING = frozenset({"Slice", "Contiguous", "StopGradient"})
_HOLDERS = (type(iter(mx.array([0]))), type(mx.array(0).at))  # each hides an array from its methods' hooks
_INDEX_TYPES = (mx.uint32, mx.int32, mx.int64)


class NotComputedError(RuntimeError):
    """The code needs the values of large arrays."""


class _Buffer:
    """The memory that a hollow array would hold."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class _Record(weakref.ref[mx.array]):
    """What is known of an array. It lives for as long as MLX would hold that: in Python, or in a graph."""

    __slots__ = ("buffer", "copy", "guess", "inputs", "is_broadcast", "key")
    __hash__, __eq__ = object.__hash__, object.__eq__
    key: int
    guess: int  # the number that stands for its values, or _REAL
    inputs: list["_Record"]
    is_broadcast: bool  # a repeat of axes of length 1, which is a view
    buffer: _Buffer | None
    copy: mx.array | None  # while it is pending: a view may keep its buffer after Python has dropped it


@dataclass
class _Transformation:
    guess: int  # the highest so far, among its arguments and what it makes
    inputs: list[_Record]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracing: list[_Transformation] = []


class Hollow:
    def __init__(self) -> None:
        self.reads: dict[str, None] = {}  # the lines that have read a made-up value
        self.scratch_folders: list[Path] = []  # the only ones in which such values may be saved
        self._records: dict[int, _Record] = {}  # by the array's id
        self._pending: dict[int, _Record] = {}
        self._buffers = weakref.WeakSet[_Buffer]()
        self._hidden: dict[int, int] = {}  # by id: the guess of a compiled function, or of one of _HOLDERS
        self._thread = _Thread()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder, mock.patch("tempfile.tempdir", folder):
            self.scratch_folders.append(Path(folder).resolve())
            with intercepted(self._hook), evaluating_buffers():
                yield
        settled.clear()

    def have_values(self, arrays: list[mx.array]) -> bool:
        return all(self._record(one).guess == _REAL for one in arrays)

    def make_up(self, arrays: list[mx.array], operands: list[mx.array]) -> None:
        for array in arrays:
            self._add(array, 0, list(map(self._record, operands)))

    def _hook(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        arrays = leaves([*args, *kwargs.values()])
        if function is mx.array.__deepcopy__:
            del arrays[1:]  # its memo has all that has been copied so far
        elif function is mx.array.__setitem__ and _overwrites(arrays, args[2]):
            del arrays[0]  # nothing is left of its old value
        if name := EVALUATING.get(id(function)):
            self._evaluate(arrays)
            if name not in ("eval", "async_eval", "__repr__") or any(one is FOR_BUFFER for one in args):
                self._check_read(arrays, kwargs.get("file") or args[0] if name.startswith("save") else None)
            return call(function, args, kwargs)
        if is_transform(function):
            return self._transformed(call, function, args, kwargs)
        result = call(function, args, kwargs)
        hidden = self._hidden.get(id(args[0]), 0) if args and type(args[0]) in _HOLDERS else _REAL
        if made := made_by(function, args, result):
            self._note(function, arrays, made, hidden)
        elif function is mx.get_active_memory or function is mx.get_peak_memory:
            return result + sum(buffer.nbytes for buffer in self._buffers)
        elif function is getattr(mx, "get_array_buffer_size", None):
            return result + self._size_of(arrays)
        elif type(result) is TRANSFORMED or type(result) in _HOLDERS:
            self._hidden[id(result)] = max(_highest(list(map(self._record, arrays))), hidden)
        return result

    def _note(self, function: Any, arrays: list[mx.array], made: list[mx.array], hidden: int) -> None:
        is_new = function is mx.array.__init__  # its data is there already, whatever its size
        inputs = list(map(self._record, arrays[is_new:]))
        guess = max(_highest(inputs), hidden)
        if guess == _REAL:
            guess = 0 if not is_new and any(one.nbytes > _SMALL_BYTES for one in made) else _REAL
        elif id(function) in _CHOICES:
            # Vocabularies keep their special tokens at the ends, so the middle one ends no generation.
            guess = arrays[0].size // max(1, made[0].size) // 2
        elif guess and made[0].dtype not in _INDEX_TYPES:
            guess = 0
        for array in made:
            self._add(array, guess, inputs)
        if function is mx.repeat or function is mx.tile:
            lengths = zip(arrays[0].shape[::-1], made[0].shape[::-1], strict=False)
            self._record(made[0]).is_broadcast = all(old in (1, new) for old, new in lengths)
        elif function is mx.load:
            self._evaluate(made)  # MLX gives no shapes for a graph that loads

    def _transformed(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        state = gc.get_referents(function)[1:-1]  # which a compiled function reads and replaces
        given = leaves([args, kwargs, state])
        inputs = list(map(self._record, given))
        self._thread.tracing.append(inside := _Transformation(_highest(inputs), inputs))
        try:
            result = call(function, args, kwargs)
        finally:
            self._thread.tracing.pop()
        guess = self._hidden[id(function)] = max(inside.guess, self._hidden.get(id(function), _REAL))
        replaced = [one for one in leaves(state) if id(one) not in self._records]
        for array in leaves(result) + replaced:
            self._add(array, 0 if array.nbytes > _SMALL_BYTES else guess, inputs)
        if replaced:  # even the state that it leaves alone, which holds only what it held
            names = Listing(given + replaced).roots
            before = dict(zip(names, inputs, strict=False))
            for new, name in zip(map(self._record, replaced), names[len(given) :], strict=True):
                old = before.get(name, new)
                new.guess, new.inputs, new.buffer = old.guess, old.inputs, old.buffer
        return result

    def _record(self, array: mx.array) -> _Record:
        """An array that no call returned is a transformation's argument, or was made before we began."""
        if id(array) not in self._records:
            if self._thread.tracing:
                guess, inputs = self._thread.tracing[-1].guess, self._thread.tracing[-1].inputs
            else:
                guess, inputs = 0 if pending_arrays([array]) else _REAL, []
            self._add(array, 0 if array.nbytes > _SMALL_BYTES else guess, inputs)
        return self._records[id(array)]

    def _add(self, array: mx.array, guess: int, inputs: list[_Record]) -> None:
        record = _Record(array, self._forget)
        record.key, record.guess, record.inputs, record.buffer = id(array), guess, inputs, None
        record.copy, record.is_broadcast = hidden_copy(array), False
        self._records[record.key] = self._pending[record.key] = record
        for inside in self._thread.tracing:
            inside.guess = max(inside.guess, guess)

    def _forget(self, record: Any) -> None:
        self._records.pop(record.key, None)
        self._pending.pop(record.key, None)

    def _size_of(self, arrays: list[mx.array]) -> int:
        held, todo = set[_Record](), list(map(self._record, arrays))
        while todo:
            if (record := todo.pop()) not in held:
                held.add(record)
                todo += record.inputs
        return sum(buffer.nbytes for buffer in {record.buffer for record in held} if buffer)

    def _check_read(self, arrays: list[mx.array], file: Any) -> None:
        if self.have_values(arrays):
            return
        if sum(one.nbytes for one in arrays) > _MOST_READ_BYTES:
            raise NotComputedError("it reads over 1 GiB of arrays that an estimate does not compute")
        if file and set(
            Path(str(file if isinstance(file, str | Path) else getattr(file, "name", ""))).resolve().parents
        ).isdisjoint(self.scratch_folders):
            raise NotComputedError(f"it would save arrays that an estimate does not compute to {file}")
        self.reads[LineTracer().here().line] = None

    def _evaluate(self, roots: list[mx.array]) -> None:
        """Evaluate these, and every array in use that MLX would compute on the way to them."""
        if self._thread.tracing:
            if not self.have_values(pending_arrays(roots)):
                raise NotComputedError("it evaluates large arrays inside a transformation, such as mx.grad")
            return
        if not any(self._record(one).key in self._pending for one in roots):
            return
        call_function(mx.eval, list(mx.random.state))  # type: ignore[call-overload]
        arrays = [*roots, *(array for one in list(self._pending.values()) if (array := one()) is not None)]
        records = list(map(self._record, arrays))
        bases = {base: base.copy for record in records for base in _sources(record) if base.copy is not None}
        graph = Listing([*arrays, *bases.values()]).graph(kernels=False)
        known = dict(zip(graph.roots, [*records, *bases], strict=True))
        del graph.roots[len(arrays) :]
        for node in graph.nodes:
            if node.name == "Depends" and len(node.inputs) == 1:
                node.name = "Contiguous"  # whose stand-in it is
            elif node.name in ("Reshape", "Flatten"):
                source = graph.producers.get(graph.origin(node.inputs[0], _IN_ORDER))
                result = known.get(node.outputs[0])
                if source and source.name in _VIEWS and not (result and result.is_broadcast):
                    node.name = "a copy"
        # Of the arrays that share a buffer, the first gives its size.
        owners = {
            graph.origin(name, _VIEWS): known[name] for name in reversed(graph.producers) if name in known
        }
        named = dict(zip(records, zip(arrays, graph.roots, strict=True), strict=True))
        done = graph.given | graph.outputs_for(graph.roots[: len(roots)])
        # A cache keeps a slice of each step for the next. It costs little, and would chain all their graphs.
        done |= {name for name in graph.roots if graph.origin(name, _SLICING) in done}
        real = [name for record, (_, name) in named.items() if record.guess == _REAL and name in done]
        overdue = set[str]()
        if any(name in graph.producers and name not in done for name in graph.roots):
            overdue = _dependent(graph, done - graph.outputs_for(real))

        # A count must not see again what is done, though other arrays' graphs still have it.
        is_counted = threading.get_ident() in observing
        if is_counted and overdue:
            settled.extend(map(hidden_copy, roots))
        else:
            settled.clear()
        values = []
        for record, (array, name) in named.items():
            if name in done or name not in graph.producers:
                self._pending.pop(record.key, None)
            if name in graph.producers and name in done:
                values.append(self._finished(array, record, graph.origin(name, _VIEWS), graph, owners))
            elif name in overdue:
                record.inputs = []  # MLX would now have let go of them
                if not is_counted and record.guess != _REAL:
                    _assign(array, call_function(mx.full, array.shape, 0, array.dtype))
        call_function(mx.eval, values)
        for record in (*records, *bases):
            if self._pending.get(record.key) is not record:
                record.copy = None

    def _finished(
        self, array: mx.array, record: _Record, base: str, graph: Graph, owners: dict[str, _Record]
    ) -> mx.array:
        """Return the array, ready for MLX to evaluate. `base` is what it is a view of, or its own name."""
        if record.guess == _REAL:
            record.inputs = []
            return array
        value = call_function(mx.full, (), record.guess if array.dtype in _INDEX_TYPES else 0, array.dtype)
        _assign(array, call_function(mx.broadcast_to, value, array.shape))
        if base not in graph.producers:  # an older array, which its inputs keep
            return array
        owner, record.inputs = owners[base], []
        if owner.buffer is None:
            owner.buffer, owner.inputs = _Buffer((array if owner.copy is None else owner.copy).nbytes), []
            self._buffers.add(owner.buffer)
        record.buffer = owner.buffer
        return array


def _overwrites(arrays: list[mx.array], value: object) -> bool:
    return len(arrays) == 2 and arrays[1] is value and arrays[0].shape == arrays[1].shape


def _assign(array: mx.array, value: mx.array) -> None:
    call_method(mx.array.__setitem__, array, (), value)


def _sources(record: _Record) -> Iterator[_Record]:
    """Yield the arrays that this one may be a view of."""
    for _ in range(_MOST_VIEWS):
        if record.inputs:
            yield (record := record.inputs[0])


def _highest(records: list[_Record]) -> int:
    return max(map(_GUESS, records), default=_REAL)


def _dependent(graph: Graph, names: frozenset[str]) -> set[str]:
    """Return the other arrays that need any of these."""
    found = set(names)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found - names
