"""Ten workloads of about 10 ms a call, for paired_gate.py. None was used to design the gate."""

import time

import mlx.core as mx
import mlx.nn as nn

# The study rewrites these two lines.
SCALE = 1
CHANGED = False
_ON_GPU = mx.default_device().type == mx.gpu


def rows(cpu, gpu):
    return max(1, round(SCALE * (gpu if _ON_GPU else cpu)))


def normal(*shape):
    values = mx.random.normal(shape)
    mx.eval(values)
    return values


def convolution():
    x, kernel = normal(rows(4, 4096), 36, 36, 16), normal(16, 3, 3, 16)
    return lambda: mx.conv2d(x, kernel)


def sort():
    x = normal(rows(160, 200_000), 1024)
    return lambda: mx.sort(x)


def embedding():
    table, count = normal(rows(50_000, 50_000), 256), rows(20_000, 4_000_000)
    ids = mx.random.randint(0, len(table), (count,))
    return lambda: table[ids]


def running_sum():
    x = normal(rows(2000, 400_000), 4096)
    return lambda: mx.cumsum(x, axis=1)


def spectrum():
    x = normal(rows(2000, 400_000), 1024)
    return lambda: mx.abs(mx.fft.rfft(x))


def layer_norm():
    x = normal(rows(2000, 800_000), 1024)
    return lambda: mx.fast.layer_norm(x, None, None, 1e-5)


def rope():
    x = normal(rows(12, 4096), 4, 1024, 64)
    return lambda: mx.fast.rope(x, 64, traditional=False, base=1e4, scale=1.0, offset=0)


def transpose():
    x = normal(rows(1000, 200_000), 2048)
    return lambda: mx.contiguous(x.T)


def recurrent():
    cell, x = nn.GRU(64, 64), normal(4, rows(40, 40), 64)
    mx.eval(cell.parameters())
    return lambda: cell(x)


def gradient():
    weights, x = [normal(256, 256) / 16 for _ in range(3)], normal(rows(32, 500_000), 256)

    def loss(weights):
        hidden = x
        for weight in weights:
            hidden = mx.tanh(hidden @ weight)
        return hidden.square().mean()

    return lambda: mx.grad(loss)(weights)


WORKLOADS = {
    build.__name__: build
    for build in (
        *(convolution, sort, embedding, running_sum, spectrum),
        *(layer_norm, rope, transpose, recurrent, gradient),
    )
}


def build(name, slowdown):
    """Return the workload. In the change it takes `slowdown` longer, whatever the machine's speed."""
    work = WORKLOADS[name]()

    def call():
        start = time.perf_counter()
        mx.eval(work())
        end = start + (time.perf_counter() - start) * (1 + slowdown * CHANGED)
        while time.perf_counter() < end:
            pass

    return call
