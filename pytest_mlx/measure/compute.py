"""The matrix kernels: matmul ceilings and quantized matrix-vector products."""

import mlx.core as mx

from pytest_mlx.files import MIB
from pytest_mlx.measure.device import Target
from pytest_mlx.measure.kernel import Kernel

MATMUL_DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED_BITS = (4, 8)
_COLUMNS = 4096
_GROUP_SIZE = 64
_CHECKED_ROWS = 4
_RELATIVE_ERROR = 0.05  # bfloat16 has three digits; a wrong kernel is off by about 1


def matmul_side(target: Target, dtype: str) -> int:
    if target.name == "gpu":
        return 8192 if target.discrete and target.array_bytes >= 512 * MIB else 2048
    # Only Apple's float32 BLAS is fast. The rest reach a few GFLOP/s, and must fit the suite's time.
    return 1024 if target.hardware.apple_silicon and dtype == "float32" else 256


def matmul_kernel(target: Target, dtype: str, side: int | None = None) -> Kernel:
    side = side or matmul_side(target, dtype)
    target.require_free(6 * 4 * side * side)
    # Explicit keys leave the user's random state alone.
    a, b = (mx.random.normal((side, side), getattr(mx, dtype), key=mx.random.key(seed)) for seed in (1, 2))
    mx.eval(a, b)

    def is_right(product: mx.array) -> bool:
        rows = (0, side - 1)
        wanted = [(a[row, :, None].astype(mx.float32) * b.astype(mx.float32)).sum(axis=0) for row in rows]
        return all(rows_agree(product[row], one) for row, one in zip(rows, wanted, strict=True))

    return Kernel(lambda: a @ b, is_right, flops=2 * side**3, array_bytes=a.nbytes)


def uses_tf32(target: Target) -> bool:
    """Whether the float32 matmul rounds its inputs to TF32's 10 bits. Call this inside measuring_on(target).

    It is tried, because the answer depends on the chip, the system, MLX's build and its settings.
    """
    if target.name == "cpu":
        return False
    side = matmul_side(target, "float32")
    lost_in_tf32 = 2.0**-13
    product = mx.full((side, side), 1 + lost_in_tf32) @ mx.eye(side)
    return bool(product[0, 0] == 1)


def quantized_kernel(target: Target, bits: int) -> Kernel:
    """One decoding step through one layer. The CPU's kernel is bound by compute, so it gets a small one."""
    weight_bytes = min(target.array_bytes, 512 * MIB) if target.name == "gpu" else 4 * MIB
    dtype = mx.float16 if target.name == "gpu" else mx.float32
    target.require_free(2 * weight_bytes)
    rows = weight_bytes * 8 // bits // _COLUMNS
    block = mx.random.normal((_CHECKED_ROWS, _COLUMNS), dtype, key=mx.random.key(1))
    parts = mx.quantize(block, _GROUP_SIZE, bits)
    weights, scales, biases = (mx.tile(part, (rows // _CHECKED_ROWS, 1)) for part in parts)
    vector = mx.random.normal((1, _COLUMNS), dtype, key=mx.random.key(2))
    mx.eval(weights, scales, biases, vector)

    def run() -> mx.array:
        return mx.quantized_matmul(vector, weights, scales, biases, group_size=_GROUP_SIZE, bits=bits)

    def is_right(product: mx.array) -> bool:
        plain = mx.dequantize(parts[0], parts[1], parts[2], _GROUP_SIZE, bits).astype(mx.float32)
        wanted = (plain * vector.astype(mx.float32)).sum(axis=1)
        return rows_agree(product[0], mx.tile(wanted, rows // _CHECKED_ROWS))

    moved = weights.nbytes + scales.nbytes + biases.nbytes + vector.nbytes + rows * vector.itemsize
    return Kernel(run, is_right, bytes=moved, flops=2 * rows * _COLUMNS, array_bytes=weight_bytes)


def rows_agree(found: mx.array, wanted: mx.array) -> bool:
    """Whether each row is what rounding alone could make of the float32 row that was wanted."""
    if found.shape != wanted.shape:
        return False
    error = mx.abs(found.astype(mx.float32) - wanted).sum(axis=-1)
    return bool(mx.all(error <= _RELATIVE_ERROR * mx.abs(wanted).sum(axis=-1)))
