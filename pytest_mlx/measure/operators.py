"""The matrix kernels, and the operations that models spend their time in. Each has a plain reference."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from pytest_mlx.files import MIB
from pytest_mlx.hardware.info import GIB
from pytest_mlx.measure.device import Target
from pytest_mlx.measure.kernel import Kernel

MATMUL_DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED_BITS = (4, 8)
GROUP_SIZE = 64  # with 4 bits, it is what MLX quantizes to by default
ACTIVE_EXPERTS = 8
CHAIN_LAYERS = 32
CACHE_STEP = 256  # mlx-lm grows a KV cache by this many tokens, and attends to a slice of it
_COLUMNS = 4096
_CHECKED_ROWS = 4
_RELATIVE_ERROR = 0.05  # bfloat16 has three digits; a wrong kernel is off by about 1
_EPSILON = 1e-5
_ROPE_BASE = 500_000.0
_BEYOND_CACHES_BYTES = 512 * MIB
_NEEDED_BYTES = {"gpu": 2 * GIB, "cpu": GIB // 2}  # inputs, outputs in flight and the reference
_Function = Callable[..., mx.array]
_seeds = itertools.count()


@dataclass(frozen=True)
class Shapes:
    dtype: mx.Dtype
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    prompt: int  # this and the next two are in tokens
    context: int
    long_context: int
    experts: tuple[int, int, int]  # their number, outputs and inputs
    audio: tuple[int, int]  # frames and channels
    small_hidden: int

    def normal(self, *shape: int) -> mx.array:
        return _normal(self.dtype, shape)

    def weight(self, outputs: int, inputs: int) -> mx.array:
        """Scaled so that a layer's output is as large as its input."""
        return self.normal(outputs, inputs) / math.sqrt(inputs)

    def quantized_weight(self, outputs: int, inputs: int) -> tuple[mx.array, ...]:
        parts = mx.quantize(self.weight(outputs, inputs))
        mx.eval(parts)  # now, so that only one unquantized weight is alive at a time
        return parts


# Changing a shape starts the history of its benchmarks anew.
SHAPES = {
    # Llama 3.1 8B; the experts of Qwen3 30B-A3B; Whisper large; the width of Qwen3 0.6B.
    "gpu": Shapes(
        mx.float16, 4096, 14336, 32, 8, 128, 2048, 4096, 32768, (128, 768, 2048), (3000, 1280), 1024
    ),
    # SmolLM2 135M; the experts of Granite 3.0 1B-A400M; Whisper tiny, on a quarter of its window.
    "cpu": Shapes(mx.float32, 576, 1536, 9, 3, 64, 256, 2048, 8192, (32, 512, 1024), (750, 384), 576),
}


class Operator(NamedTuple):
    """One layer's use of an operation."""

    apply: _Function
    reference: _Function  # the same result from other operations, given float32 inputs
    inputs: tuple[mx.array, ...]
    flops: int
    extra_bytes: int = 0  # what it moves, less the size of its inputs and its output
    # The devices on which it is bound by memory, so that one layer would be read from a cache.
    layered_on: tuple[str, ...] = ("gpu",)


def operator_kernel(name: str, target: Target) -> Kernel:
    """One call goes through enough layers, each with arrays of its own, to outgrow the caches."""
    target.require_free(_NEEDED_BYTES[target.name])
    operator = OPERATORS[name](SHAPES[target.name])
    mx.eval(operator.inputs)
    arrays = (*operator.inputs, operator.apply(*operator.inputs))
    layer_bytes = sum(one.nbytes for one in arrays) + operator.extra_bytes
    layers = [operator.inputs]
    if target.name in operator.layered_on:
        count = math.ceil(min(target.array_bytes, _BEYOND_CACHES_BYTES) / layer_bytes)
        # MLX's own copy shares the buffer.
        layers += [tuple(one * 1 for one in operator.inputs) for _ in range(count - 1)]
        mx.eval(layers)

    def is_right(outputs: list[mx.array]) -> bool:
        wanted = operator.reference(*map(_widened, operator.inputs))
        return len(outputs) == len(layers) and all(_rows_agree(output, wanted) for output in outputs)

    return Kernel(
        lambda: [operator.apply(*inputs) for inputs in layers],
        is_right,
        bytes=len(layers) * layer_bytes,
        flops=len(layers) * operator.flops,
    )


def _matmul_side(target: Target, dtype: str) -> int:
    if target.name == "gpu":
        return 8192 if target.discrete and target.array_bytes >= 512 * MIB else 2048
    # Only Apple's float32 BLAS is fast. The rest reach a few GFLOP/s, and must fit the suite's time.
    return 1024 if target.hardware.apple_silicon and dtype == "float32" else 256


def matmul_kernel(target: Target, dtype: str, side: int | None = None) -> Kernel:
    side = side or _matmul_side(target, dtype)
    target.require_free(6 * 4 * side * side)
    a, b = (_normal(getattr(mx, dtype), (side, side)) for _ in range(2))
    mx.eval(a, b)

    def is_right(product: mx.array) -> bool:
        return all(_rows_agree(product[row], (_widened(a[row, :, None]) * b).sum(axis=0)) for row in (0, -1))

    return Kernel(lambda: a @ b, is_right, flops=2 * side**3, array_bytes=a.nbytes)


def uses_tf32(target: Target) -> bool:
    """Whether the float32 matmul rounds its inputs to TF32's 10 bits. Call this inside measuring_on(target).

    It is tried, because the answer depends on the chip, the system, MLX's build and its settings.
    """
    if target.name == "cpu":
        return False
    side = _matmul_side(target, "float32")
    lost_in_tf32 = 2.0**-13
    product = mx.full((side, side), 1 + lost_in_tf32) @ mx.eye(side)
    return bool(product[0, 0] == 1)


def quantized_kernel(target: Target, bits: int) -> Kernel:
    """One decoding step through one layer. The CPU's kernel is bound by compute, so it gets a small one."""
    weight_bytes = min(target.array_bytes, 512 * MIB) if target.name == "gpu" else 4 * MIB
    shapes = SHAPES[target.name]
    target.require_free(2 * weight_bytes)
    rows = weight_bytes * 8 // bits // _COLUMNS
    block = mx.quantize(shapes.normal(_CHECKED_ROWS, _COLUMNS), bits=bits)
    vector = shapes.normal(1, _COLUMNS)
    weight, scales, biases = (mx.tile(part, (rows // _CHECKED_ROWS, 1)) for part in block)
    inputs = [vector, weight, scales, biases]
    mx.eval(inputs)

    def is_right(product: mx.array) -> bool:
        wanted = (mx.dequantize(*block, bits=bits) * _widened(vector)).sum(axis=1)
        return _rows_agree(product[0], mx.tile(wanted, rows // _CHECKED_ROWS))

    return Kernel(
        lambda: mx.quantized_matmul(vector, weight, scales, biases, bits=bits),
        is_right,
        bytes=sum(one.nbytes for one in inputs) + rows * vector.itemsize,
        flops=2 * rows * _COLUMNS,
        array_bytes=weight_bytes,
    )


def _rows_agree(found: mx.array, wanted: mx.array) -> bool:
    """Whether each row is what rounding alone could make of the float32 row that was wanted."""
    if found.shape != wanted.shape:
        return False
    error = mx.abs(found - wanted).sum(axis=-1)
    return bool(mx.all(error <= _RELATIVE_ERROR * mx.abs(wanted).sum(axis=-1)))


def _widened(array: mx.array) -> mx.array:
    return array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array


def _normal(dtype: mx.Dtype, shape: tuple[int, ...]) -> mx.array:
    # An explicit key leaves the user's random state alone.
    return mx.random.normal(shape, dtype, key=mx.random.key(next(_seeds)))


def _dequantized_product(x: mx.array, weight: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
    product = x @ mx.dequantize(weight, scales, biases).swapaxes(-1, -2)
    mx.eval(product)
    return product


def _attention(shapes: Shapes, queries: int, context: int, spare: int = 0) -> Operator:
    """Causal attention to the first `context` tokens of a cache that has room for `spare` more."""
    scale = shapes.head_size**-0.5
    mask = "causal" if queries > 1 else None

    def apply(query: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        if spare:
            keys, values = keys[:, :, :context], values[:, :, :context]
        return mx.fast.scaled_dot_product_attention(query, keys, values, scale=scale, mask=mask)

    def reference(query: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        visible = mx.arange(context - queries, context)[:, None] >= mx.arange(context)
        heads = []
        for head in range(shapes.heads):
            shared = head * shapes.kv_heads // shapes.heads
            scores = mx.where(visible, scale * query[0, head] @ keys[0, shared, :context].T, -math.inf)
            heads.append(mx.softmax(scores, axis=-1) @ values[0, shared, :context])
            mx.eval(heads[-1])
        return mx.stack(heads)[None]

    query = shapes.normal(1, shapes.heads, queries, shapes.head_size)
    keys, values = (shapes.normal(1, shapes.kv_heads, context + spare, shapes.head_size) for _ in range(2))
    visible_pairs = queries * context - queries * (queries - 1) // 2
    return Operator(
        apply,
        reference,
        (query, keys, values),
        flops=4 * shapes.heads * shapes.head_size * visible_pairs,
        extra_bytes=-2 * keys[:, :, context:].nbytes,
        layered_on=("gpu",) if queries == 1 else (),
    )


def _matvec(shapes: Shapes) -> Operator:
    weight = shapes.weight(shapes.intermediate, shapes.hidden)
    return Operator(
        lambda x, weight: x @ weight.T,
        lambda x, weight: (x * weight).sum(axis=1)[None],
        (shapes.normal(1, shapes.hidden), weight),
        flops=2 * weight.size,
        layered_on=("gpu", "cpu"),
    )


def _quantized_matmul(shapes: Shapes, rows: int) -> Operator:
    weight = shapes.quantized_weight(shapes.intermediate, shapes.hidden)
    return Operator(
        mx.quantized_matmul,
        _dequantized_product,
        (shapes.normal(rows, shapes.hidden), *weight),
        flops=2 * rows * shapes.intermediate * shapes.hidden,
    )


def _gather_qmm(shapes: Shapes) -> Operator:
    """Decoding a batch in which each expert is chosen once, so that each weight is read once."""
    experts, outputs, inputs = shapes.experts
    weights = [shapes.quantized_weight(outputs, inputs) for _ in range(experts)]
    chosen = mx.random.permutation(experts, key=mx.random.key(0)).reshape(-1, ACTIVE_EXPERTS)
    x = shapes.normal(len(chosen), 1, 1, inputs)
    stacked = (mx.stack(list(parts)) for parts in zip(*weights, strict=True))
    return Operator(
        lambda x, chosen, *weight: mx.gather_qmm(x, *weight, rhs_indices=chosen),  # type: ignore[misc]
        lambda x, chosen, *weight: _dequantized_product(x, *(part[chosen] for part in weight)),
        (x, chosen, *stacked),
        flops=2 * experts * outputs * inputs,
    )


def _rms_norm(shapes: Shapes) -> Operator:
    x = shapes.normal(shapes.prompt, shapes.hidden) * 3
    return Operator(
        lambda x, weight: mx.fast.rms_norm(x, weight, _EPSILON),
        lambda x, weight: weight * x / mx.sqrt((x * x).mean(axis=-1, keepdims=True) + _EPSILON),
        (x, shapes.normal(shapes.hidden)),
        flops=4 * x.size,  # a square, a sum and two products
    )


def _rope(shapes: Shapes) -> Operator:
    size = shapes.head_size

    def reference(x: mx.array) -> mx.array:
        angles = mx.arange(shapes.prompt)[:, None] * _ROPE_BASE ** (-mx.arange(0, size, 2) / size)
        first, second = mx.split(x, 2, axis=-1)
        cos, sin = mx.cos(angles), mx.sin(angles)
        return mx.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)

    x = shapes.normal(1, shapes.heads, shapes.prompt, size)
    return Operator(
        lambda x: mx.fast.rope(x, size, traditional=False, base=_ROPE_BASE, scale=1.0, offset=0),
        reference,
        (x,),
        flops=3 * x.size,  # two products and a sum; the angles are not counted
    )


def _convolution(shapes: Shapes) -> Operator:
    """The second layer of Whisper's encoder."""
    (frames, channels), width, stride = shapes.audio, 3, 2

    def reference(x: mx.array, weight: mx.array) -> mx.array:
        padded = mx.pad(x, [(0, 0), (1, 1), (0, 0)])
        taps = [padded[:, tap : tap + frames : stride] @ weight[:, tap].T for tap in range(width)]
        return mx.stack(taps).sum(axis=0)

    weight = shapes.weight(channels, width * channels).reshape(channels, width, channels)
    return Operator(
        lambda x, weight: mx.conv1d(x, weight, stride=stride, padding=1),
        reference,
        (shapes.normal(1, frames, channels), weight),
        flops=2 * (frames // stride) * weight.size,
        layered_on=(),
    )


def _quantized_chain(shapes: Shapes) -> Operator:
    """Small layers that each wait for the one before, so that the cost of a launch shows."""

    def through(product: _Function, x: mx.array, *parts: mx.array) -> mx.array:
        for start in range(0, len(parts), 3):
            x = product(x, *parts[start : start + 3])
        return x

    size = shapes.small_hidden
    x = shapes.normal(1, size)
    weights = [shapes.quantized_weight(size, size) for _ in range(CHAIN_LAYERS)]
    return Operator(
        partial(through, mx.quantized_matmul),
        partial(through, _dequantized_product),
        (x, *itertools.chain(*weights)),
        flops=2 * CHAIN_LAYERS * size * size,
        extra_bytes=2 * (CHAIN_LAYERS - 1) * x.nbytes,
        layered_on=(),
    )


# The names are ids in stored histories: never rename one.
OPERATORS: dict[str, Callable[[Shapes], Operator]] = {
    "attention-prefill": lambda shapes: _attention(shapes, shapes.prompt, shapes.prompt),
    "attention-long": lambda shapes: _attention(shapes, 1, shapes.long_context),
    "attention-strided": lambda shapes: _attention(shapes, 1, shapes.context, spare=CACHE_STEP),
    "matvec": _matvec,
    "qmm-1": lambda shapes: _quantized_matmul(shapes, 1),
    "qmm-8": lambda shapes: _quantized_matmul(shapes, 8),
    "qmm-512": lambda shapes: _quantized_matmul(shapes, 512)._replace(layered_on=()),
    "gather_qmm": _gather_qmm,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "conv1d": _convolution,
    "qmm-chain": _quantized_chain,
}
