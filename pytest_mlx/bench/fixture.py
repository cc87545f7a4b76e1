"""The mlx_benchmark fixture. This module loads in every run: keep it light."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_mlx.bench.mlx_benchmark import MLXBenchmark


@pytest.fixture
def mlx_benchmark(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[MLXBenchmark]:
    """Times a function of MLX code, lazy work included, under --mlx-bench; otherwise runs it once."""
    from pytest_mlx.bench.start import benchmarking
    from pytest_mlx.machine.current import stopping_on_usage_error

    with stopping_on_usage_error(request.session):
        session = benchmarking(request.config)
    from pytest_mlx.bench.mlx_benchmark import MLXBenchmark
    from vllm_mlx.measure.device import settings_kept

    with settings_kept():
        yield MLXBenchmark(request.node, benchmark, session)
