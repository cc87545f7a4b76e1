import os

import pytest

pytest_plugins = ["pytester"]


def pytest_configure(config):
    if not config.getoption("mlx_bench"):
        # Tests compare float32 results closely, which TF32 would fail on an M5 or an NVIDIA GPU.
        # Not the ini option: benchmarks in this checkout should measure MLX's default.
        os.environ.setdefault("MLX_ENABLE_TF32", "0")
    elif config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        # tests/ needs the dev extra, and times nothing.
        config.args[:] = ["examples"]
