"""The hooks that run in every pytest run. All else is imported once a flag, marker or fixture is used."""

import pytest

from pytest_mlx.options import add_options, get_options

pytest_plugins = ["pytest_mlx.selection.hooks", "pytest_mlx.fixtures.hardware"]


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    get_options(config)
