"""Selection's hooks. This module loads in every run: the work is imported once a flag or marker is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_mlx.options import get_options

if TYPE_CHECKING:
    from pytest_mlx.results.records import Requirements

MARKERS = {
    "requires_chip": '(*specs, reason=None): skip unless the chip is like "M3 Max", "M3*" or ">=M2,<M4".',
    "requires_memory": "(gb, reason=None): skip unless the machine has this much memory, in GiB.",
    "requires_gpu_cores": "(n, reason=None): skip unless the Apple GPU has this many cores.",
    "requires_bandwidth": "(gbs, reason=None): skip unless the peak memory bandwidth reaches this, in GB/s.",
    "requires_backend": "(*names, reason=None): skip unless MLX's backend is one of: metal, cuda, cpu, gpu.",
    "requires_bare_metal": "(reason=None): skip unless the machine is known not to be virtual.",
}
_LOG = "mlx-requirements-log"
_GATE = "mlx-requirements-gate"
_WORKER_PROPERTIES = pytest.StashKey[dict[str, str]]()


def pytest_configure(config: pytest.Config) -> None:
    for name, text in MARKERS.items():
        config.addinivalue_line("markers", name + text)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if not get_options(config).given:
        return
    from pytest_mlx.selection.outcomes import FailOnSkip, RequirementsLog
    from pytest_mlx.selection.runner import RunnerHeader, check_runner

    if not hasattr(config, "workerinput"):
        check_runner(config)
        config.pluginmanager.register(RunnerHeader(config), "mlx-header")
    config.pluginmanager.register(RequirementsLog(), _LOG)
    if "skip" in get_options(config).fail_on:
        config.pluginmanager.register(FailOnSkip(), "mlx-fail-on-skip")


def pytest_collection_finish(session: pytest.Session) -> None:
    config, items = session.config, session.items
    if config.option.collectonly or not any(
        mark.name in MARKERS for item in items for mark in item.iter_markers()
    ):
        return
    from pytest_mlx.selection.gate import Gate, evaluate

    if evaluate(config, items, MARKERS) and not config.pluginmanager.has_plugin(_GATE):
        config.pluginmanager.register(Gate(), _GATE)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if properties := getattr(node, "workeroutput", {}).get("mlx_properties"):
        node.config.stash[_WORKER_PROPERTIES] = properties


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    config = session.config
    if not config.getoption("xmlpath", None):
        return
    from pytest_mlx.selection import junit

    # Under xdist, only the workers know whether a marker or fixture was used.
    properties = config.stash.get(_WORKER_PROPERTIES, None) or junit.properties(config)
    if hasattr(config, "workeroutput"):
        config.workeroutput["mlx_properties"] = properties
    else:
        from pytest_mlx.compat.junit import add_suite_properties

        add_suite_properties(config, properties)


def requirements_log(config: pytest.Config) -> Requirements:
    """The tests with hardware markers that ran and were skipped so far, in a run with one of our flags."""
    from pytest_mlx.results.records import Requirements

    log = config.pluginmanager.get_plugin(_LOG)
    return Requirements(ran=log.ids(ran=True), skipped=log.ids(ran=False)) if log else Requirements()
