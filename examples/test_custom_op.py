"""A custom operation against its reference: is it right, and is it faster?"""

import mlx.core as mx
import pytest


def reference_distances(points, centres):
    return ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)


def fast_distances(points, centres):
    """The same squared distances, without the points x centres x features temporary."""
    return (points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1)


@pytest.fixture
def points():
    return mx.random.normal((2048, 64), key=mx.random.key(0))


@pytest.fixture
def centres():
    return mx.random.normal((128, 64), key=mx.random.key(1))


@pytest.mark.mlx_benchmark(flops=2 * 2048 * 128 * 64, max_memory="16MB")
def test_distances(mlx_benchmark, points, centres):
    distances = mlx_benchmark(fast_distances, points, centres)
    assert mx.allclose(distances, reference_distances(points, centres), rtol=1e-2)


def test_faster_than_the_reference(mlx_benchmark, points, centres):
    comparison = mlx_benchmark.compare(reference_distances, fast_distances, points, centres)
    assert comparison.low > 1
