"""The bandwidth kernels, and the bytes that each moves."""

import functools
import mmap
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from pytest_mlx.files import MIB
from pytest_mlx.measure.device import CannotMeasureError, Target
from pytest_mlx.measure.graph import pending_operations
from pytest_mlx.measure.kernel import Kernel
from pytest_mlx.measure.state import by_id, new_arrays, set_aside

# Every array is rows of this many four-byte numbers. A row holds small whole numbers, so checks are exact.
WIDTH = 4096
_ROW_BYTES = 4 * WIDTH
_SCALAR = 3
_OUTPUTS_IN_FLIGHT = 3
_FLUSH_BYTES = 256 * MIB
# A smaller share costs more to hand to a stream than it saves.
_BYTES_PER_STREAM = {"cpu": MIB, "gpu": 256 * MIB}
# mx.full reads its value and uses large blocks, which costs 3% of the bandwidth on CUDA.
_CUDA_FILL = """
    size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    reinterpret_cast<float4*>(out)[index] = make_float4(VALUE, VALUE, VALUE, VALUE);
"""


class _Definition(NamedTuple):
    reads: int  # arrays
    writes: int
    operation: Callable[..., mx.array]  # of the arrays read, or of the shape if there are none
    expected: Callable[..., Any]  # a row of the output, from NumPy's copy of a row of each input
    dtype: mx.Dtype = mx.float32


@functools.cache
def _cuda_fill() -> Any:
    return mx.fast.cuda_kernel(name="fill_rows", input_names=[], output_names=["out"], source=_CUDA_FILL)


def _fill(shape: tuple[int, int]) -> mx.array:
    if mx.default_device().type == mx.cpu or mx.metal.is_available():
        return mx.full(shape, _SCALAR, mx.float32)
    outputs: list[mx.array] = _cuda_fill()(
        inputs=[],
        template=[("VALUE", _SCALAR)],
        output_shapes=[shape],
        output_dtypes=[mx.float32],
        grid=(shape[0] * WIDTH // 4, 1, 1),
        threadgroup=(256, 1, 1),
    )
    return outputs[0]


DEFINITIONS = {
    # On a CPU, a sum of floats is bound by the chain of additions rather than by memory.
    "read": _Definition(1, 0, lambda a: a.sum(axis=1), lambda a, b: a.sum(), mx.uint32),
    "write": _Definition(0, 1, _fill, lambda a, b: _SCALAR),
    # MLX's copy shares the buffer and moves nothing.
    "scale": _Definition(1, 1, lambda a: a * _SCALAR, lambda a, b: a * _SCALAR),
    "add": _Definition(2, 1, lambda a, b: a + b, lambda a, b: a + b),
    # Uncompiled, this is two kernels that move five arrays.
    "triad": _Definition(2, 1, mx.compile(lambda a, b: a + _SCALAR * b), lambda a, b: a + _SCALAR * b),
}
_ROWS = [1 + np.arange(WIDTH) % period for period in (251, 127)]


def _gap(array_bytes: int) -> bytes:
    """While it is held, the next array of that size starts at a random distance from the one before.

    On a CPU, arrays that lie end to end can compete for the same cache lines, which costs up to 15%. The gap
    is as large as the array, or it would go into some smaller hole. It uses no pages.
    """
    # Not `random`, whose state belongs to the user's tests.
    return bytes(array_bytes + mmap.PAGESIZE * secrets.randbelow(256))


def bandwidth_kernel(name: str, target: Target, array_bytes: int = 0) -> Kernel:
    """Without a size, the arrays are the target's large ones."""
    array_bytes = array_bytes or target.array_bytes
    definition = DEFINITIONS[name]
    if name == "triad":
        # Without a working compiler, MLX leaves it as two kernels and says nothing.
        with mx.stream(target.device):
            sample = mx.array(_ROWS[0], mx.float32)
            if pending_operations([definition.operation(sample, sample)]) > 1:
                raise CannotMeasureError(
                    "MLX did not fuse the triad into one kernel: that needs a C++ compiler on the CPU, "
                    "and MLX_DISABLE_COMPILE unset"
                )
    target.require_free((definition.reads + definition.writes * _OUTPUTS_IN_FLIGHT) * array_bytes)

    streams = target.streams()[: max(1, array_bytes // _BYTES_PER_STREAM[target.name])]
    shape = (array_bytes // _ROW_BYTES // len(streams), WIDTH)
    shares: list[tuple[mx.Stream, Any, object]] = []
    for stream in streams:
        inputs, gaps = [], []  # the gaps are held, so that no output comes to lie against an input
        for row in _ROWS[: definition.reads]:
            with mx.stream(stream):
                inputs.append(mx.contiguous(mx.broadcast_to(mx.array(row, definition.dtype), shape)))
            mx.eval(inputs)
            if target.name == "cpu":
                gaps.append(_gap(inputs[-1].nbytes))
        shares.append((stream, inputs or [shape], gaps))

    def run() -> list[mx.array]:
        outputs = []
        for stream, arguments, _ in shares:
            with mx.stream(stream):
                outputs.append(definition.operation(*arguments))
                if len(streams) > 1:  # evaluated together, the streams would wait for each other
                    mx.async_eval(outputs[-1])
        return outputs

    def is_right(outputs: list[mx.array]) -> bool:
        expected = mx.array(definition.expected(*_ROWS), definition.dtype)
        wanted = shape if definition.writes else shape[:1]
        return all(output.shape == wanted and mx.all(output == expected).item() for output in outputs)

    exact_bytes = len(streams) * shape[0] * _ROW_BYTES
    moved = (definition.reads + definition.writes) * exact_bytes
    return Kernel(run, is_right, bytes=moved, array_bytes=array_bytes)


def sweep_sizes(target: Target) -> list[int]:
    """From arrays whose cost is the launch, through the caches, towards the large arrays."""
    sizes = [64 * 1024, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
    return sizes if target.name == "cpu" else [*sizes, 256 * MIB]


def dispatch_kernel(operations: int = 1) -> Kernel:
    """A chain of additions so small that only their dispatch takes time."""
    one = mx.ones((4,))
    mx.eval(one)

    def run() -> mx.array:
        total = one
        for _ in range(operations):
            total = total + one
        return total

    return Kernel(run, lambda total: total.tolist() == [operations + 1] * 4, pipelined=False)


def cache_flusher(target: Target) -> Callable[[], None]:
    """Reading, unlike writing, leaves no dirty lines for the timed call to write back."""
    with new_arrays() as (made, _):
        kernel = bandwidth_kernel("read", target, min(_FLUSH_BYTES, target.array_bytes))
    set_aside.update(by_id(made))
    return lambda: mx.eval(kernel.run())
