"""The hooks that run in every pytest run. All else is imported once a flag, marker or fixture is used."""

import pytest

from pytest_mlx.options import SUITE_ID, add_options, get_options

pytest_plugins = [
    "pytest_mlx.selection.hooks",
    "pytest_mlx.fixtures.hardware",
    "pytest_mlx.fixtures.benchmark",
]


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "mlx_benchmark(bytes=, flops=, tokens=, setup=, cold=, pipelined=, tolerance=, min_efficiency=, "
        "max_memory=, workload=): options for the mlx_benchmark fixture.",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    options = get_options(config)
    if not options.bench and any(f"{SUITE_ID}::" in argument for argument in config.args):
        raise pytest.UsageError(f"{SUITE_ID} is pytest-mlx's built-in suite: add --mlx-bench to run it")
    if options.given:
        from pytest_mlx.running.start import start

        start(config)
