"""--mlx-tf32: whether float32 products may round their inputs to TF32."""

import os
import sys

import pytest

VARIABLE = "MLX_ENABLE_TF32"


def set_tf32(config: pytest.Config, enabled: bool) -> None:
    """For this process and those that it starts, until the run ends."""
    before = os.environ.get(VARIABLE)
    config.add_cleanup(lambda: _apply(before))
    _apply(str(int(enabled)))


def _apply(value: str | None) -> None:
    if value is None:
        os.environ.pop(VARIABLE, None)
    else:
        os.environ[VARIABLE] = value
    # MLX reads the variable once. Its later releases can be told of a change.
    if settings := getattr(sys.modules.get("mlx.core"), "config", None):
        settings.update(VARIABLE, int(value != "0"))
