"""A small library, fast and slow, and its benchmark."""

from tests.projects import HEADER

# No noise comes near the tolerance, and the slowdown is far beyond it.
AGAINST = ("--mlx-against=main", "--mlx-tolerance=200")
MODEL = """
import time
import mlx.core as mx

def pause(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass

def step(x):
    pause({seconds})
    return x + 1

def allocate():
    return mx.ones({size}) + 1

def promote(x):
    x = x.astype(mx.{dtype})
    return x[:8] @ x

def repeat(x):
    for _ in range({steps}):
        x = x + 1
    return x
"""
FAST = MODEL.format(seconds=0.002, size=2**18, dtype="float16", steps=1)
SLOW = MODEL.format(seconds=0.05, size=2**20, dtype="float32", steps=100)
STEP = f"""{HEADER}
import model, random, unittest

def test_step(mlx_benchmark):
    mlx_benchmark(model.step, mx.ones(4096))
"""
