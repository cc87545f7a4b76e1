"""A write kernel for CUDA. mx.full reads its value and uses large blocks, which costs 3% of the bandwidth."""

import functools
from typing import Any

import mlx.core as mx

_THREADS_PER_BLOCK = 256
_STORES_PER_THREAD = 1
_SOURCE = """
    float4* block = reinterpret_cast<float4*>(out) + size_t(blockIdx.x) * blockDim.x * STORES;
    #pragma unroll
    for (int store = 0; store < STORES; ++store) {
        block[store * blockDim.x + threadIdx.x] = make_float4(VALUE, VALUE, VALUE, VALUE);
    }
"""


@functools.cache
def _kernel() -> Any:
    return mx.fast.cuda_kernel(name="fill_rows", input_names=[], output_names=["out"], source=_SOURCE)


def cuda_fill(shape: tuple[int, int], value: int) -> mx.array:
    """A float32 array of `value`. Its size must be a multiple of what one block writes."""
    outputs: list[mx.array] = _kernel()(
        inputs=[],
        template=[("VALUE", value), ("STORES", _STORES_PER_THREAD)],
        output_shapes=[shape],
        output_dtypes=[mx.float32],
        grid=(shape[0] * shape[1] // (4 * _STORES_PER_THREAD), 1, 1),
        threadgroup=(_THREADS_PER_BLOCK, 1, 1),
    )
    return outputs[0]
