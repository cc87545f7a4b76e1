"""Hardware-aware tests and trustworthy benchmarks for MLX.

PYTEST_DONT_REWRITE: a program may import this package before it starts pytest.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_mlx.bench.mlx_benchmark import MLXBenchmark
    from pytest_mlx.closeness import assert_close
    from pytest_mlx.counting.count import count_work
    from pytest_mlx.counting.work import Work
    from pytest_mlx.hardware import HardwareInfo
    from pytest_mlx.measure.comparison import Comparison
    from pytest_mlx.results.records import Result

__all__ = ["Comparison", "HardwareInfo", "MLXBenchmark", "Result", "Work", "assert_close", "count_work"]

# Each is imported at first use: this package loads in every pytest run, and they need NumPy or MLX.
_EXPORTS = {
    "Comparison": "pytest_mlx.measure.comparison",
    "HardwareInfo": "pytest_mlx.hardware",
    "MLXBenchmark": "pytest_mlx.bench.mlx_benchmark",
    "Result": "pytest_mlx.results.records",
    "Work": "pytest_mlx.counting.work",
    "assert_close": "pytest_mlx.closeness",
    "count_work": "pytest_mlx.counting.count",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)
