"""Selecting tests by hardware. To see another machine's choice, add --mlx-simulate="M3 Max" -rs."""

import mlx.core as mx
import pytest


@pytest.mark.requires_chip(">=M2", reason="bfloat16 is tuned for M2 and later")
def test_bfloat16_matmul():
    ones = mx.ones((64, 64), mx.bfloat16)
    assert (ones @ ones)[0, 0].item() == 64


@pytest.mark.parametrize(
    "tokens",
    [1024, pytest.param(65536, marks=[pytest.mark.requires_memory(32), pytest.mark.requires_backend("gpu")])],
)
def test_attention_over_a_long_cache(tokens):
    query, cache = mx.ones((1, 8, 1, 64)), mx.ones((1, 8, tokens, 64))
    output = mx.fast.scaled_dot_product_attention(query, cache, cache, scale=0.125)
    assert mx.allclose(output, query, atol=1e-3)


def test_softmax_on_every_device(mlx_device):
    assert mx.softmax(mx.arange(8.0)).sum().item() == pytest.approx(1)
