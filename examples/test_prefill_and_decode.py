"""Two benchmarks after one set-up: a prompt's attention, and a decoding step that extends its KV cache."""

import mlx.core as mx
from mlx import nn

WIDTH, PROMPT = 128, 64


def extend(attention, cache, x):
    cache.append(x)
    context = mx.concatenate(cache, axis=1)
    return attention(x, context, context)


def test_attention_layer(mlx_benchmark):
    attention = nn.MultiHeadAttention(WIDTH, num_heads=4)
    prompt, token = mx.random.normal((1, PROMPT, WIDTH)), mx.random.normal((1, 1, WIDTH))

    prefill, decode = mlx_benchmark.named("prefill"), mlx_benchmark.named("decode")
    prefill.configure(tokens=PROMPT, setup=lambda: (attention, [], prompt))
    decode.configure(tokens=1, setup=lambda: (attention, [prompt], token))
    assert prefill(extend).shape == prompt.shape
    assert decode(extend).shape == token.shape
