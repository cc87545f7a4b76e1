"""The cost rules: the FLOPs of each of MLX's operations, and the bytes that it reads and writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from pytest_mlx.counting.layout import RESHAPES, Operand

# Stored with each count. Raise it when a change here or in layout.py gives the same graph other figures.
RULES_VERSION = 2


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
    """A gathered product reads no more matrices of an operand than it has indices."""
    *matrices, left, right = call.inputs
    moved = left.nbytes + right.nbytes + call.written
    for one in matrices:
        available = max(1, math.prod(one.shape[:-2]))
        moved += one.nbytes * min(right.size, available) // available
    return moved


def _grouped_matrices(call: Call) -> int:
    """A grouped product reads no more matrices than it has rows."""
    rows, matrices, offsets = call.inputs[:3]
    groups = max(1, matrices.shape[0])
    return (
        rows.nbytes + matrices.nbytes * min(rows.shape[0], groups) // groups + offsets.nbytes + call.written
    )


def _per_output(flops: int) -> Callable[[Call], int]:
    return lambda call: flops * call.size


def _per_input(flops: int, position: int = 0) -> Callable[[Call], int]:
    return lambda call: flops * call.inputs[position].size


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
    flops: Callable[[Call], int] = _per_output(0)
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
_TABLE = {
    _ARITHMETIC: Rule(_per_output(1)),
    _CONVERSIONS: Rule(),
    "Arange RandomBits Concatenate Pad": Rule(),
    # On a GPU, MLX partitions by sorting, and a count made on a CPU must gate those too.
    "Sort Partition": Rule(_sorted_flops, _sorted_bytes(with_indices=False)),
    "ArgSort ArgPartition": Rule(_sorted_flops, _sorted_bytes(with_indices=True)),
    "SearchSorted": Rule(_searched_flops, _searched_bytes),
    "Broadcast Transpose Slice Split AsStrided View Depends Contiguous": Rule(bytes=_unless_a_view),
    "CustomTransforms": Rule(bytes=lambda call: 0),
    " ".join(RESHAPES): Rule(bytes=_unless_a_view),
    "Gather GatherAxis DynamicSlice": Rule(bytes=_taken),
    "SliceUpdate DynamicSliceUpdate": Rule(bytes=_updated(1)),
    "Scatter ScatterAxis MaskedScatter": Rule(bytes=_updated(-1)),
    "Sum Prod Min Max And Or ArgReduce CumSum CumProd CumMin CumMax CumLogAddExp": Rule(_per_input(1)),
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
    "FFT": Rule(_fft),
    "Hadamard": Rule(_hadamard),
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
FUSABLE = frozenset((_ARITHMETIC + _CONVERSIONS).split())
UPDATES = frozenset({"SliceUpdate", "DynamicSliceUpdate", "Scatter", "ScatterAxis", "MaskedScatter"})
