"""One decoding step of attention, which reads the whole KV cache for a single token."""

import mlx.core as mx
import pytest

HEADS, HEAD_SIZE = 8, 64


def attend(query, keys, values):
    return mx.fast.scaled_dot_product_attention(query, keys, values, scale=HEAD_SIZE**-0.5)


@pytest.mark.parametrize("context", [256, 4096])
@pytest.mark.mlx_benchmark(cold=True, tokens=1)
def test_decode_attention(mlx_benchmark, context):
    query = mx.random.normal((1, HEADS, 1, HEAD_SIZE))
    keys = mx.random.normal((1, HEADS, context, HEAD_SIZE))
    values = mx.full(keys.shape, 3.0)
    mlx_benchmark.configure(bytes=keys.nbytes + values.nbytes, flops=4 * keys.size)

    output = mlx_benchmark(attend, query, keys, values)

    assert mx.allclose(output, mx.array(3.0), rtol=1e-2)  # a weighted mean of threes
