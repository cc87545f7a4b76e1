"""The benchmarks of history_gate.py. The history's method was not developed on any of them.

SLOWDOWN=2 does each piece of work twice. The bandwidth kernels take any factor, as longer arrays.
"""

import os

import mlx.core as mx
import pytest
from mlx import nn

SLOWDOWN = float(os.environ.get("SLOWDOWN", "1"))


def convolution():
    image, weights = mx.random.normal((1, 32, 32, 16)), mx.random.normal((32, 3, 3, 16))
    return lambda: mx.conv2d(image, weights, padding=1)


def top_tokens():
    logits = mx.random.normal((2, 32_000))
    return lambda: mx.argsort(logits, axis=-1)[:, -40:]


def attention():
    queries, keys, values = (mx.random.normal((1, 4, 96, 32)) for _ in range(3))
    return lambda: mx.fast.scaled_dot_product_attention(queries, keys, values, scale=0.18, mask="causal")


def gradients():
    model, batch = nn.Sequential(nn.Linear(48, 96), nn.Tanh(), nn.Linear(96, 10)), mx.random.normal((16, 48))
    step = nn.value_and_grad(model, lambda: model(batch).square().mean())
    mx.eval(model.parameters(), batch)
    return step


def embedding():
    table, tokens = mx.random.uniform(shape=(8192, 512)), mx.random.randint(0, 8192, (8192,))
    return lambda: table[tokens]


def spectrum():
    frames = mx.random.normal((256, 1024))
    return lambda: mx.abs(mx.fft.rfft(frames))


@pytest.mark.parametrize("make", [convolution, top_tokens, attention, gradients, embedding, spectrum])
def test_model(mlx_benchmark, make):
    work = make()
    mx.eval(work())
    assert mlx_benchmark(lambda: [work() for _ in range(round(SLOWDOWN))])


KERNELS = {
    "negate": lambda a, b: -a,
    "subtract": lambda a, b: a - b,
    "maximum": lambda a, b: mx.maximum(a, b),
    "narrow": lambda a, b: a.astype(mx.float16),
    "compare": lambda a, b: a < b,
    "absolute": lambda a, b: mx.abs(a),
}


@pytest.mark.mlx_benchmark(pipelined=True)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel(mlx_benchmark, name):
    a, b = (mx.full((round(SLOWDOWN * 100) << 22,), value) for value in (1.5, 2.5))
    assert mlx_benchmark(lambda: KERNELS[name](a, b)).size
