"""The three benchmarks of false_alarms.py. STEPS=11 is 10% more work. None is a control's twin."""

import os

import mlx.core as mx
import pytest

STEPS = int(os.environ.get("STEPS", "10"))


def memory_bound():
    a, b = (mx.full((STEPS << 20,), value) for value in (1.5, 2.5))
    return lambda: a * b


def compute_bound():
    a, b = mx.random.normal((160, 24 * STEPS)), mx.random.normal((24 * STEPS, 160))
    return lambda: a @ b


def dispatch_bound():
    small = mx.ones((64,))

    def chain():
        x = small
        for _ in range(5 * STEPS):
            x = mx.maximum(x * small, small) - small
        return x

    return chain


WORKLOADS = pytest.mark.parametrize("make", [memory_bound, compute_bound, dispatch_bound])


@WORKLOADS
def test_ours(mlx_benchmark, make):
    assert mlx_benchmark(make()).size


@WORKLOADS
def test_theirs(benchmark, make):
    work = make()
    limit = mx.set_cache_limit(2**30)  # as mlx_benchmark does, or this would time page faults
    try:
        benchmark(lambda: mx.eval(work()))
    finally:
        mx.set_cache_limit(limit)
    assert work().size
