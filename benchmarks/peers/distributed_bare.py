"""The communicator against bare `mx.distributed` calls, interleaved.

pytest --mlx-bench --mlx-suite=off benchmarks/peers/distributed_bare.py
"""

import pytest

from benchmarks.harness.link import BARE, OPERATIONS, SIZES, identity, leading


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_against_bare_calls(mlx_benchmark, note, link, operation, size):
    bare, ours, group = BARE[operation], getattr(link, operation), link.group
    mlx_benchmark.configure(bytes=SIZES[size], workload=identity(link))
    with leading(link, operation, SIZES[size]) as message:
        result = mlx_benchmark.compare(lambda: bare(message, group=group), lambda: ours(message))
    note(f"{result.speedup:.3f} times bare calls ({result.low:.3f} to {result.high:.3f}); target 0.95")
