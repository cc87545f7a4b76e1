"""Following strides through views, to know how much a broadcast holds and when a reshape must copy."""

import functools
import math
from typing import NamedTuple

import mlx.core as mx

from pytest_mlx.measure.graph import Graph, Node

RESHAPES = frozenset({"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze"})


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: mx.Dtype
    strides: tuple[int, ...]
    base: str  # the array that owns the buffer
    constant: bool = False  # one number that no operation made, such as the 3 of `a * 3`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What reading all of it moves: a broadcast axis counts once, and a constant stays in a register."""
        held = math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride or not n)
        return 0 if self.constant else held * self.dtype.size


def operands(graph: Graph) -> dict[str, Operand]:
    """Each array's layout. An input, or an array that an operation writes, is taken to be in row order."""
    found = {
        name: Operand(shape, dtype, _row_strides(shape), name, not shape and not graph.is_computed(name))
        for name, (shape, dtype) in graph.specs.items()
    }
    for node in graph.nodes:
        for position, name in enumerate(node.outputs if node.inputs else ()):
            source, shape = found[node.inputs[position if node.name == "Depends" else 0]], found[name].shape
            if name not in graph.given and (strides := _view_strides(node, source, shape)) is not None:
                found[name] = source._replace(shape=shape, dtype=found[name].dtype, strides=strides)
    return found


def _view_strides(node: Node, source: Operand, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the operation writes a new buffer."""
    match node.kind:
        case "Broadcast":
            own = tuple(
                stride if n > 1 else 0 for n, stride in zip(source.shape, source.strides, strict=True)
            )
            return (0,) * (len(shape) - len(own)) + own
        case "Transpose":
            return tuple(source.strides[axis] for axis in node.arguments[0])
        case "Slice":
            return tuple(a * b for a, b in zip(source.strides, node.arguments[2], strict=True))
        case "Split" | "Depends":
            return source.strides
        case "AsStrided":
            return tuple(node.arguments[1])
        case "View":
            return _row_strides(shape)
        case "Contiguous":
            return source.strides if _runs(source) in ([], [(source.size, 1)]) else None
        case kind if kind in RESHAPES:
            return _reshaped(source, shape)
    return None


@functools.lru_cache(1024)
def _row_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _runs(source: Operand) -> list[tuple[int, int]]:
    """The length and stride of each group of axes that can be stepped through as one."""
    runs: list[tuple[int, int]] = []
    for length, stride in zip(source.shape, source.strides, strict=True):
        if length > 1:
            joined = runs.pop()[0] if runs and runs[-1][1] == length * stride else 1
            runs.append((joined * length, stride))
    return runs


def _reshaped(source: Operand, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """A reshape is a view if no new axis spans two runs."""
    if not source.size:
        return _row_strides(shape)
    runs, strides = _runs(source), []
    for length in reversed(shape):
        if length == 1:
            strides.append(1)
            continue
        left, stride = runs.pop()
        if left % length:
            return None
        strides.append(stride)
        if left > length:
            runs.append((left // length, stride * length))
    return tuple(reversed(strides))
