"""Hardware-aware tests and trustworthy benchmarks for MLX.

PYTEST_DONT_REWRITE: a program may import this package before it starts pytest.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_mlx.closeness import assert_close

__all__ = ["assert_close"]

# Each is imported at first use: this package loads in every pytest run, and they need NumPy or MLX.
_EXPORTS = {"assert_close": "pytest_mlx.closeness"}


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)
