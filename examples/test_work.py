"""Four common slowdowns, each caught by counting work. Each pair computes the same thing."""

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx import count_work

WIDTH = 512


@pytest.fixture
def x():
    return mx.ones((1, WIDTH), mx.bfloat16)


@pytest.fixture
def layers():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
    model.set_dtype(mx.bfloat16)
    return model


def scaled(layers, x):
    return layers(x * 0.5)


def scaled_by_an_array(layers, x):
    return layers(x * mx.array(0.5))  # float32, and so is everything after it


def test_the_model_stays_in_bfloat16(layers, x):
    assert count_work(scaled, layers, x).dtypes == {"bfloat16"}
    assert count_work(scaled_by_an_array, layers, x).dtypes == {"float32"}


def mish(x):
    return x * mx.tanh(mx.log1p(mx.exp(x)))


def test_the_activation_is_one_kernel():
    x = mx.ones((WIDTH, WIDTH))
    fused, plain = count_work(mx.compile(mish), x), count_work(mish, x)
    assert (fused.operations, fused.bytes) == (1, 2 * x.nbytes)
    assert (plain.operations, plain.bytes) == (4, 9 * x.nbytes)


def total_loss(batches):
    return sum(batch.square().mean() for batch in batches)


def total_loss_by_item(batches):
    return sum(batch.square().mean().item() for batch in batches)


def test_the_loop_never_waits(x):
    assert count_work(total_loss, [x] * 16).waits == 0
    assert count_work(total_loss_by_item, [x] * 16).waits == 16


def store_in_place(cache, position, key):
    cache["keys"][position] = key


def store_by_copying(cache, position, key):
    keys = cache["keys"]
    cache["keys"] = mx.concatenate([keys[:position], key, keys[position + 1 :]])


def test_a_step_does_not_copy_the_cache(x):
    cache = {"keys": mx.zeros((4096, WIDTH), mx.bfloat16)}
    assert count_work(store_in_place, cache, 7, x).bytes == 2 * x.nbytes
    assert count_work(store_by_copying, cache, 7, x).bytes == 2 * cache["keys"].nbytes
