"""Latency and bandwidth of the communicator, by the size of one rank's message."""

import pytest

from benchmarks.harness.link import OPERATIONS, SIZES, identity, leading


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_collective(mlx_benchmark, link, operation, size):
    collective = getattr(link, operation)
    mlx_benchmark.configure(bytes=SIZES[size], workload=identity(link))
    with leading(link, operation, SIZES[size]) as message:
        result = mlx_benchmark(collective, message)
    assert result.sum().item() == link.world_size * message.size
