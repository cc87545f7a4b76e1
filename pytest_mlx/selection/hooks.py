"""Selection's hooks. This module loads in every run: the work is imported once a flag or marker is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_mlx.options import early_tf32, get_options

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
# Projects had markers of these names before we did: one that a project registers stays its own.
SHARED_MARKERS = {
    "requires_macos": '(spec=None, reason=None): skip unless this is macOS, of a version like ">=26.2".',
    "requires_mlx": '(spec=None, reason=None): skip unless MLX runs here, in a version like ">=0.32".',
    "requires_nax": "(reason=None): skip unless MLX can use the Apple GPU's matrix units.",
    "requires_device": '(name, reason=None): skip unless the default device is this one, "gpu" or "cpu".',
    "mlx_skipif": "(chip=, backend=, device=, virtual=, macos=, mlx=, reason=): skip if all given match.",
    "mlx_xfail": "(chip=, backend=, device=, virtual=, macos=, mlx=, reason=, raises=, run=, strict=): "
    "expect a failure if all given match.",
}
_LOG = "mlx-requirements-log"
_GATE = "mlx-requirements-gate"
_WORKER_PROPERTIES = pytest.StashKey[dict[str, str]]()


# Before any conftest.py, which may compute something as it is imported.
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _set_tf32(early_config, early_tf32(early_config))


def _set_tf32(config: pytest.Config, enabled: bool | None) -> None:
    if enabled is not None:
        from pytest_mlx.selection.tf32 import set_tf32

        set_tf32(config, enabled)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, text in _our_markers(config).items():
        config.addinivalue_line("markers", name + text)


def _our_markers(config: pytest.Config) -> dict[str, str]:
    ours = {name + text for name, text in SHARED_MARKERS.items()}
    others = (line for line in config.getini("markers") if line not in ours)
    taken = {line.partition(":")[0].partition("(")[0].strip() for line in others}
    return MARKERS | {name: text for name, text in SHARED_MARKERS.items() if name not in taken}


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if not get_options(config).given:
        return
    from pytest_mlx.selection.outcomes import FailOnSkip, RequirementsLog
    from pytest_mlx.selection.runner import RunnerHeader, check_runner

    _set_tf32(config, get_options(config).tf32)  # again: the flag overrides a conftest.py
    if not hasattr(config, "workerinput"):
        check_runner(config)
        config.pluginmanager.register(RunnerHeader(config), "mlx-header")
    config.pluginmanager.register(RequirementsLog(), _LOG)
    if "skip" in get_options(config).fail_on:
        config.pluginmanager.register(FailOnSkip(), "mlx-fail-on-skip")
    options = get_options(config)
    if options.isolate or options.bench or options.count_only:
        from pytest_mlx.selection.isolation import Isolation

        config.pluginmanager.register(Isolation(config, every_test=options.isolate), "mlx-isolation")


def pytest_collection_finish(session: pytest.Session) -> None:
    config, items = session.config, session.items
    _set_tf32(config, get_options(config).tf32)  # and it overrides a test module
    markers = _our_markers(config)  # again: a conftest.py deeper in the tree may have registered one
    if config.option.collectonly or not any(
        mark.name in markers for item in items for mark in item.iter_markers()
    ):
        return
    from pytest_mlx.selection.gate import Gate, evaluate

    if evaluate(config, items, markers) and not config.pluginmanager.has_plugin(_GATE):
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
