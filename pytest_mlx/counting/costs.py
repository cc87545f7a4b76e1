"""The cost rules: the FLOPs of each of MLX's operations, and the bytes that it reads and writes.

Strides are followed through views, to know how much a broadcast holds and when a reshape must copy.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from pytest_mlx.measure.graph import Graph, Node, dtype_name

# Stored with each count. Raise it when a change here gives the same graph other figures.
RULES_VERSION = 3
_SPARE_BYTES = 16384  # mx.contiguous copies a slice of a buffer that is larger by more, so as to free that
_RESHAPES = "Reshape Flatten Unflatten ExpandDims Squeeze"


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


class Call(NamedTuple):
    inputs: list[Operand]
    outputs: list[Operand]
    arguments: Sequence[Any]
    input_is_kept: bool  # the caller still holds the first input, so an update must copy it

    @property
    def size(self) -> int:
        return self.outputs[0].size

    @property
    def written(self) -> int:
        return sum(one.size * one.dtype.size for one in self.outputs)


def _all_operands(call: Call) -> int:
    return sum(one.nbytes for one in call.inputs) + call.written


def _unless_a_view(call: Call) -> int:
    return 0 if call.outputs[0].base == call.inputs[0].base else _all_operands(call)


def _taken(call: Call) -> int:
    """A gather reads its indices, and only the elements that they name."""
    return sum(one.nbytes for one in call.inputs[1:]) + 2 * call.written


def _updated(update: int) -> Callable[[Call], int]:
    """MLX writes into the first input, unless somebody else needs it."""

    def moved(call: Call) -> int:
        target, changes = call.inputs[0], call.inputs[update]
        copied = target.nbytes + call.written if call.input_is_kept else 0
        return copied + sum(one.nbytes for one in call.inputs[1:]) + changes.size * target.dtype.size

    return moved


def _chosen_matrices(call: Call) -> int:
    """A gathered product reads a matrix for each index, or each just once if the indices are sorted."""
    *matrices, left, right = call.inputs
    moved = left.nbytes + right.nbytes + call.written
    for one in matrices:
        available = max(1, math.prod(one.shape[:-2]))
        read = min(right.size, available) if any(call.arguments[-2:]) else right.size
        moved += one.nbytes * read // available
    return moved


def _grouped_matrices(call: Call) -> int:
    """A grouped product reads no more matrices than it has rows."""
    rows, matrices, offsets = call.inputs[:3]
    groups = max(1, matrices.shape[0])
    return (
        rows.nbytes + matrices.nbytes * min(rows.shape[0], groups) // groups + offsets.nbytes + call.written
    )


def _per_input(flops: int) -> Callable[[Call], int]:
    return lambda call: flops * call.inputs[0].size


def _product(call: Call) -> int:
    per_term = 8 if call.outputs[0].dtype == mx.complex64 else 2
    return per_term * call.size * call.inputs[0].shape[-1]


def _convolution(call: Call) -> int:
    # A transposed convolution spreads its input out with zeros, which take no arithmetic.
    input_dilation = call.arguments[4]
    return 2 * call.size * math.prod(call.inputs[1].shape[1:]) // math.prod(input_dilation)


def _attention(with_keys: int, with_values: int) -> Callable[[Call], int]:
    """By its number of products. A mask saves nothing, as in the unfused form."""

    def flops(call: Call) -> int:
        queries, keys, values = call.inputs[:3]
        scores = math.prod(queries.shape[:-1]) * keys.shape[-2]
        return scores * (2 * with_keys * keys.shape[-1] + 2 * with_values * values.shape[-1] + _SOFTMAX)

    return flops


def _fft(call: Call) -> int:
    axes, _, real = call.arguments[:3]
    signal = max(call.inputs[0], call.outputs[0], key=lambda one: one.size)
    length = math.prod(signal.shape[axis] for axis in axes)
    return round((2.5 if real else 5) * signal.size * math.log2(max(1, length)))


def _hadamard(call: Call) -> int:
    return round(call.size * math.log2(max(1, call.outputs[0].shape[-1])))


def _halvings(length: int) -> int:
    return max(0, length - 1).bit_length()


def _sorted_flops(call: Call) -> int:
    """A merge sort makes log2(n) passes over a row of n, and each compares every element once."""
    return call.size * _halvings(call.inputs[0].shape[call.arguments[-1]])


def _sorted_bytes(with_indices: bool) -> Callable[[Call], int]:
    """Each pass reads and writes every element, and the index that travels with it."""

    def moved(call: Call) -> int:
        element = call.inputs[0].dtype.size + (call.outputs[0].dtype.size if with_indices else 0)
        return max(2 * element * _sorted_flops(call), _all_operands(call))

    return moved


def _searched_flops(call: Call) -> int:
    """A binary search reads and compares log2(n) elements for each value."""
    return call.size * _halvings(call.inputs[0].size + 1)


def _searched_bytes(call: Call) -> int:
    return _searched_flops(call) * call.inputs[0].dtype.size + call.inputs[1].nbytes + call.written


class Rule(NamedTuple):
    flops: Callable[[Call], int] = lambda call: 0
    bytes: Callable[[Call], int] = _all_operands


_SOFTMAX = 5  # the maximum, a subtraction, an exponential, the sum and a division
_ARITHMETIC = """
    Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh BitwiseAnd BitwiseInvert BitwiseOr BitwiseXor
    Ceil Conjugate Cos Cosh Divide DivMod Equal Erf ErfInv Exp Expm1 Floor FloorDivide Greater GreaterEqual
    LeftShift Less LessEqual Log Log10 Log1p Log2 LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Multiply NaNEqual Negative NotEqual Power Remainder RightShift Round Rsqrt Sigmoid Sign SignBit Sin Sinh
    Sqrt Square Subtract Tan Tanh
"""
_CONVERSIONS = "AsType Full Imag Real Select ToFP8 FromFP8"
_SCANS = "CumSum CumProd CumMin CumMax CumLogAddExp"
_TABLE = {
    _ARITHMETIC: Rule(lambda call: call.size),
    _CONVERSIONS: Rule(),
    "Arange RandomBits Concatenate Pad": Rule(),
    # On a GPU, MLX partitions by sorting, and a count made on a CPU must gate those too.
    "Sort Partition": Rule(_sorted_flops, _sorted_bytes(with_indices=False)),
    "ArgSort ArgPartition": Rule(_sorted_flops, _sorted_bytes(with_indices=True)),
    "SearchSorted": Rule(_searched_flops, _searched_bytes),
    "Broadcast Transpose Slice Split AsStrided View Depends Contiguous": Rule(bytes=_unless_a_view),
    "CustomTransforms": Rule(bytes=lambda call: 0),
    _RESHAPES: Rule(bytes=_unless_a_view),
    "Gather GatherAxis DynamicSlice": Rule(bytes=_taken),
    "SliceUpdate DynamicSliceUpdate": Rule(bytes=_updated(1)),
    "Scatter ScatterAxis MaskedScatter": Rule(bytes=_updated(-1)),
    f"Sum Prod Min Max And Or ArgReduce {_SCANS}": Rule(_per_input(1)),
    "Matmul QuantizedMatmul QQMatmul": Rule(_product),
    "AddMM": Rule(lambda call: _product(call) + call.size),
    "GatherMM GatherQMM": Rule(_product, _chosen_matrices),
    "GroupedMM": Rule(_product, _grouped_matrices),
    "Convolution": Rule(_convolution),
    "ScaledDotProductAttention": Rule(_attention(1, 1)),
    "ScaledDotProductAttentionVJP": Rule(_attention(3, 2)),  # it computes the scores again
    "Softmax": Rule(_per_input(_SOFTMAX)),
    "LogSumExp CrossEntropy CrossEntropyVJP": Rule(_per_input(4)),
    "RoPE": Rule(_per_input(3)),
    "RMSNorm": Rule(_per_input(4)),
    "RMSNormVJP": Rule(_per_input(8)),
    "LayerNorm": Rule(_per_input(7)),
    "LayerNormVJP": Rule(_per_input(14)),
    "Quantize": Rule(lambda call: 2 * max(call.inputs[0].size, call.size)),
    # Each step decays the state, reads it for the key, updates it and reads it for the query.
    "GatedDeltaUpdate": Rule(lambda call: 7 * call.inputs[2].size * call.inputs[0].shape[-1]),
    "FFT": Rule(_fft),
    "Hadamard": Rule(_hadamard),
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
FUSABLE = frozenset((_ARITHMETIC + _CONVERSIONS).split())
# On Metal these write over an input of their result's size, if nothing else needs it.
REUSING = FUSABLE.union(f"Compiled Softmax RMSNorm LayerNorm Hadamard {_SCANS}".split())
UPDATES = frozenset({"SliceUpdate", "DynamicSliceUpdate", "Scatter", "ScatterAxis", "MaskedScatter"})


class Cost(NamedTuple):
    node: Node
    flops: int = 0
    moved_bytes: int = 0
    new_bytes: int = 0  # of the buffers that it allocates: 0 for a view, or an update in place
    dtype: str | None = None  # the floating type that it computes in
    parts: Sequence["Cost"] = ()  # of a fused region, which has no FLOPs of its own
    sources: Sequence[Operand] = ()  # the inputs that were evaluated before


def costs_of(matches: dict[Node, Node], exported: Graph) -> dict[Node, Cost]:
    """Return the cost of each listed operation, by its match in the export."""
    layout = _operands(exported)
    kept = {layout[name].base for name in exported.kept.union(exported.roots)}

    def cost(node: Node) -> Cost:
        inputs, outputs = [layout[name] for name in node.inputs], [layout[name] for name in node.outputs]
        call = Call(inputs, outputs, node.arguments, bool(inputs) and inputs[0].base in kept)
        rule = RULES.get(node.kind, Rule())
        flops, moved = rule.flops(call), rule.bytes(call)
        in_place = not moved or (node.kind in UPDATES and not call.input_is_kept)
        # A comparison computes in its inputs' type; arithmetic on integers has no FLOPs.
        typed = outputs + inputs if flops else outputs
        floating = (dtype_name(one.dtype) for one in typed if mx.issubdtype(one.dtype, mx.inexact))
        parts = list(map(cost, node.fused))
        sources = [layout[one.base] for one in inputs if not exported.is_computed(one.base)]
        return Cost(node, flops, moved, 0 if in_place else call.written, next(floating, None), parts, sources)

    return {node: cost(twin) for node, twin in matches.items()}


def _operands(graph: Graph) -> dict[str, Operand]:
    """Each array's layout. An input, or an array that an operation writes, is taken to be in row order."""
    found = {
        name: Operand(shape, dtype, _row_strides(shape), name, not shape and not graph.is_computed(name))
        for name, (shape, dtype) in graph.specs.items()
    }
    for node in graph.nodes:
        for position, name in enumerate(node.outputs if node.inputs else ()):
            source, shape = found[node.inputs[position if node.name == "Depends" else 0]], found[name].shape
            if node.name == "Contiguous" and found[source.base].nbytes > source.nbytes + _SPARE_BYTES:
                continue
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
        case kind if kind in _RESHAPES.split():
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
