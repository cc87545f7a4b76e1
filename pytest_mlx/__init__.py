"""Hardware-aware tests and trustworthy benchmarks for MLX.

PYTEST_DONT_REWRITE: a program may import this package before it starts pytest.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_mlx.bench.mlx_benchmark import MLXBenchmark
    from pytest_mlx.closeness import assert_close
    from pytest_mlx.results.records import Result
    from vllm_mlx.hardware import HardwareInfo
    from vllm_mlx.measure.comparison import Comparison
    from vllm_mlx.measure.counting.count import count_work
    from vllm_mlx.measure.work import Work

__all__ = ["Comparison", "HardwareInfo", "MLXBenchmark", "Result", "Work", "assert_close", "count_work"]

# Each is imported at first use: this package loads in every pytest run, and they need NumPy or MLX.
_EXPORTS = {
    "Comparison": "vllm_mlx.measure.comparison",
    "HardwareInfo": "vllm_mlx.hardware",
    "MLXBenchmark": "pytest_mlx.bench.mlx_benchmark",
    "Result": "pytest_mlx.results.records",
    "Work": "vllm_mlx.measure.work",
    "assert_close": "pytest_mlx.closeness",
    "count_work": "vllm_mlx.measure.counting.count",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)
