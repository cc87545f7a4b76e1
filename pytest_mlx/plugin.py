"""The hooks that run in every pytest run. All else is imported once a flag, marker or fixture is used."""

import os
from typing import TYPE_CHECKING, cast

import pytest

from pytest_mlx.bench import fixture
from pytest_mlx.options import (
    INITIAL_ENVIRON,
    SUITE_ID,
    WORKER_PLUGIN,
    add_options,
    estimate_setting,
    get_options,
)
from pytest_mlx.selection import hooks as selection

if TYPE_CHECKING:
    from pytest_mlx.bench.benchmark import Judge
    from pytest_mlx.bench.session import Benchmarking


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    # Not through pytest_plugins, for each entry of which pytest searches every installed package.
    for module in (selection, fixture):
        pluginmanager.register(module)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    early_config.stash[INITIAL_ENVIRON] = dict(os.environ)
    if setting := estimate_setting(early_config):
        from pytest_mlx.bench.start import start_estimating

        start_estimating(early_config, setting)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "mlx_benchmark(bytes=, flops=, tokens=, items=, rates=, setup=, cold=, pipelined=, warmup=, "
        "tolerance=, output_tolerance=, min_efficiency=, max_memory=, workload=): options for the "
        "mlx_benchmark fixture. On a unittest.TestCase, it also provides self.mlx_benchmark.",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    options = get_options(config)
    if not options.bench and any(f"{SUITE_ID}::" in argument for argument in config.args):
        raise pytest.UsageError(f"{SUITE_ID} is pytest-mlx's built-in suite: add --mlx-bench to run it")
    if options.count_only and any(f"{SUITE_ID}::" in argument for argument in config.args):
        raise pytest.UsageError(f"{SUITE_ID} times the machine, so it cannot run with --mlx-count-only")
    if options.given:
        from pytest_mlx.bench.start import start

        start(config, _make_judge)
    if options.bench and not options.count_only:
        from pytest_mlx.suite.collection import SuiteCollection

        config.pluginmanager.register(SuiteCollection(config), "mlx-suite")


def _make_judge(session: "Benchmarking") -> "Judge":
    config, options = session.config, session.options
    if worker := config.pluginmanager.get_plugin(WORKER_PLUGIN):
        return cast("Judge", worker.turn_taker(session))
    if (options.against or options.against_python) and session.recorder.writing:
        from pytest_mlx.paired.against import PairedJudge

        config.pluginmanager.register(judge := PairedJudge(session), "mlx-paired")
        return judge
    return session.default_judge
