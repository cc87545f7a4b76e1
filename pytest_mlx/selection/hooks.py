"""Selection's hooks and fixtures. This module loads in every run: the work is imported once it is needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_mlx.compat import add_suite_property
from pytest_mlx.options import early_tf32, get_options

if TYPE_CHECKING:
    import mlx.core as mx

    from pytest_mlx.hardware import HardwareInfo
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
_TF32 = "MLX_ENABLE_TF32"
_REPORTER = "mlx-requirements-reporter"
_GATE = "mlx-requirements-gate"
_PROPERTIES = pytest.StashKey[dict[str, str]]()


# Before any conftest.py, which may compute something as it is imported.
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _set_tf32(early_config, early_tf32(early_config))


def _set_tf32(config: pytest.Config, enabled: bool | None) -> None:
    """Set it for this process and those that it starts, until the run ends."""
    if enabled is not None:
        patch = pytest.MonkeyPatch()
        patch.setenv(_TF32, str(int(enabled)))
        _update_mlx()
        config.add_cleanup(_update_mlx)
        config.add_cleanup(patch.undo)  # the last is called first


def _update_mlx() -> None:
    # MLX reads the variable once. Its later releases can be told of a change.
    settings = getattr(sys.modules.get("mlx.core"), "config", None)
    if settings:
        settings.update(_TF32, int(os.environ.get(_TF32) != "0"))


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
    from pytest_mlx.selection.gate import Reporter, check_runner

    _set_tf32(config, get_options(config).tf32)  # again: the flag overrides a conftest.py
    if not hasattr(config, "workerinput"):
        check_runner(config)
    config.pluginmanager.register(Reporter(), _REPORTER)
    options = get_options(config)
    if options.isolate or options.bench:
        from pytest_mlx.selection.isolation import Isolation

        config.pluginmanager.register(Isolation(config, every_test=options.isolate), "mlx-isolation")


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    _set_tf32(config, get_options(config).tf32)  # and it overrides a test module
    markers = _our_markers(config)  # again: a conftest.py deeper in the tree may have registered one
    used = (mark.name in markers for item in session.items for mark in item.iter_markers())
    if config.option.collectonly or not any(used):
        return
    from pytest_mlx.selection.gate import Gate, evaluate

    if evaluate(session, markers) and not config.pluginmanager.has_plugin(_GATE):
        config.pluginmanager.register(Gate(), _GATE)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, only the workers know whether a marker or fixture was used."""
    properties = getattr(node, "workeroutput", {}).get("mlx_properties", {})
    node.config.stash.setdefault(_PROPERTIES, {}).update(properties)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Record the machine in JUnit's report, if the run has used a flag, marker or fixture of ours."""
    config = session.config
    if not config.getoption("xmlpath", None):
        return
    from pytest_mlx.machine.current import machine_if_used

    properties = config.stash.get(_PROPERTIES, {})
    hardware = machine_if_used(config)
    if hardware:
        for name, fact in (vars(hardware) | {"bandwidth_uncertain": hardware.bandwidth_uncertain}).items():
            key = "mlx_" + name.removeprefix("mlx_")
            if isinstance(fact, bool):
                properties[key] = str(fact).lower()
            elif isinstance(fact, int | float):
                properties[key] = f"{fact:g}"
            elif isinstance(fact, str) and not name.endswith("_error"):  # an error may hold paths
                properties[key] = fact
    if hasattr(config, "workeroutput"):
        config.workeroutput["mlx_properties"] = properties
    for name, text in properties.items():
        add_suite_property(config, name, text)


def requirements_log(config: pytest.Config) -> Requirements:
    """Return the marked tests that ran and were skipped so far, in a run with one of our flags."""
    from pytest_mlx.results.records import Requirements

    outcomes = getattr(config.pluginmanager.get_plugin(_REPORTER), "ran", {})
    ran = {nodeid for nodeid in outcomes if outcomes[nodeid]}
    return Requirements(ran=tuple(sorted(ran)), skipped=tuple(sorted(outcomes.keys() - ran)))


@pytest.fixture(scope="session")
def hardware(request: pytest.FixtureRequest) -> HardwareInfo:
    """This machine's HardwareInfo; under --mlx-simulate, the simulated machine's."""
    from pytest_mlx.machine.current import machine, stopping_on_usage_error

    with stopping_on_usage_error(request.session):
        return machine(request.config)


@pytest.fixture(scope="session")
def hardware_profile(pytestconfig: pytest.Config, hardware: HardwareInfo) -> dict[str, float | None] | None:
    """The "bandwidth" and "gpu_cores" of the chip's bin (the highest that fits), or None if it has none."""
    from pytest_mlx.machine.current import chip_table

    bins = chip_table(pytestconfig).get(hardware.chip_name)
    if not bins:
        return None
    bandwidth = hardware.memory_bandwidth_gbs
    cores = (one.gpu_cores for one in bins if one.gpu_cores and one.bandwidth_gbs == bandwidth)
    return {"bandwidth": bandwidth, "gpu_cores": hardware.gpu_cores or max(cores, default=None)}


@pytest.fixture
def mlx_device(request: pytest.FixtureRequest) -> Iterator[mx.Device]:
    """Runs the test once on each usable device, which is MLX's default device meanwhile."""
    from pytest_mlx.selection.gate import chosen_device

    name = chosen_device(request)
    import mlx.core as mx

    previous = mx.default_device()
    mx.set_default_device(mx.Device(getattr(mx, name)))
    yield mx.default_device()
    mx.set_default_device(previous)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "mlx_device" in metafunc.fixturenames:
        from pytest_mlx.selection.gate import parametrize_devices

        parametrize_devices(metafunc)
