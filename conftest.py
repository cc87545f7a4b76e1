import pytest

pytest_plugins = ["pytester"]


def pytest_configure(config):
    # `pytest --mlx-bench` is the README's first command. tests/ needs the dev extra, and times nothing.
    if config.getoption("mlx_bench") and config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        config.args[:] = ["examples"]
