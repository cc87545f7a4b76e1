"""Skipping the tests and devices that this machine cannot run, and reporting on it and on the skips.

Markers are evaluated in one pass after collection, so a run in which all hold pays nothing for each test.
"""

from __future__ import annotations  # pytest 8.1 does not export TerminalReporter

import sys
from collections.abc import Container, Generator
from typing import Any

import pytest

from pytest_mlx import values
from pytest_mlx.compat import is_ours_to_parametrize, skip_at_test
from pytest_mlx.machine import describe, gpu_problem, mlx_problem
from pytest_mlx.machine.current import (
    benchmark_device,
    chip_table,
    machine,
    real_machine,
    stopping_on_usage_error,
)
from pytest_mlx.options import get_options
from pytest_mlx.selection.requirements import XFAIL_OPTIONS, shortfall
from pytest_mlx.selection.specs import parse_specs

_DEVICES = ("gpu", "cpu")
_SHORTFALL = pytest.StashKey[str]()  # on each test that has requirements; empty if they are met
_ERROR = pytest.StashKey[Exception]()
_HARDWARE_REASONS = pytest.StashKey[set[str]]()


def evaluate(session: pytest.Session, marker_names: Container[str]) -> bool:
    """Note on each marked test how it fares. Return whether any must be kept from running."""
    reasons: dict[str, str | None] = {}
    faulty = False
    for item in session.items:
        marks = [mark for mark in item.iter_markers() if mark.name in marker_names]
        if not marks:
            continue
        device = item.callspec.params.get("mlx_device") if hasattr(item, "callspec") else None
        skips = []
        for mark in marks:
            key = f"{mark.name}{mark.args}{mark.kwargs}{device}"  # as text: True == 1, and a list has no hash
            if key not in reasons:
                try:
                    reasons[key] = _reason(session.config, mark, device)
                except (ValueError, pytest.UsageError) as error:
                    item.stash[_ERROR], faulty = error, True
                    break
            reason = reasons[key]
            if reason and mark.name == "mlx_xfail":
                options = {name: value for name, value in mark.kwargs.items() if name in XFAIL_OPTIONS}
                item.add_marker(pytest.mark.xfail(reason=reason, **options))
            elif reason:
                skips.append(reason)
        item.stash[_SHORTFALL] = "; ".join(dict.fromkeys(skips))
    return faulty or any(reasons.values())


def _reason(config: pytest.Config, mark: pytest.Mark, own_device: object) -> str | None:
    """`own_device` is this case's, if the test uses mlx_device."""
    hardware, device = machine(config), get_options(config).device
    if isinstance(own_device, str) and own_device in _DEVICES:
        device = own_device
    elif hardware.has_gpu and not hardware.simulated and "mlx.core" in sys.modules:
        from pytest_mlx.measure.device import default_device_name

        device = default_device_name()  # a conftest.py may have set it
    try:
        return shortfall(mark, hardware, chip_table(config), device)
    except ValueError as error:
        raise ValueError(f"{mark.name}: {error}") from None


def hardware_reason(config: pytest.Config, reason: str) -> str:
    """Note that a skip with this reason is the hardware's doing."""
    config.stash.setdefault(_HARDWARE_REASONS, set()).add(reason)
    return reason


class Gate:
    # Ahead of skip and xfail, so that neither can hide a malformed marker.
    @pytest.hookimpl(specname="pytest_runtest_setup", tryfirst=True)
    def pytest_runtest_setup_errors(self, item: pytest.Item) -> None:
        error = item.stash.get(_ERROR, None)
        if isinstance(error, pytest.UsageError):
            with stopping_on_usage_error(item.session):
                raise error
        if error:
            path, line, _ = item.location
            pytest.fail(f"{path}: {error}" if line is None else f"{path}:{line + 1}: {error}", pytrace=False)

    # After skip and skipif, whose reasons come first, and before any fixture.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        reason = item.stash.get(_SHORTFALL, "")
        if reason:
            skip_at_test(hardware_reason(item.config, reason))


def check_runner(config: pytest.Config) -> None:
    """Stop unless the machine is what --mlx-expect and --mlx-device ask for."""
    options, hardware = get_options(config), machine(config)
    if options.expect:
        try:
            expected = parse_specs([options.expect], chip_table(config))
        except ValueError as error:
            raise pytest.UsageError(f"--mlx-expect: {error}") from None
        if not expected.matches(hardware.chip):
            raise pytest.UsageError(f"--mlx-expect: needs {expected}; this is {describe(hardware)}")
    if options.device == "gpu":
        benchmark_device(config)


class Reporter:
    """In a run with one of our flags: the header, --mlx-fail-on=skip, and which marked tests ran."""

    def __init__(self) -> None:
        self.ran: dict[str, bool] = {}

    def pytest_report_header(self, config: pytest.Config) -> str:
        hardware = machine(config)
        version = f", MLX {hardware.mlx_version}" if hardware.mlx_version else ""
        return f"mlx: {describe(hardware)}{version}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        config = terminalreporter.config
        # -q hides the header, and a simulated run must never pass for a real one.
        if get_options(config).simulate and (terminalreporter.no_header or not terminalreporter.showheader):
            terminalreporter.write_line(self.pytest_report_header(config))

    # The outermost wrapper, so that xfail cannot excuse the failure.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if _SHORTFALL in item.stash:
            report.mlx_has_requirements = True  # xdist carries it from a worker to the controller
        if (
            report.skipped
            and isinstance(report.longrepr, tuple)
            and "skip" in get_options(item.config).fail_on
        ):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if reason in item.config.stash.get(_HARDWARE_REASONS, ()):
                report.outcome = "failed"
                report.longrepr = f"{reason} (--mlx-fail-on=skip)"
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "mlx_has_requirements"):
            return
        # Whatever kept the body from running counts as a skip: the test is just as uncovered.
        if report.when == "setup":
            self.ran[report.nodeid] = report.passed
        elif report.when == "call":
            self.ran[report.nodeid] = not report.skipped or hasattr(report, "wasxfail")


def parametrize_devices(metafunc: pytest.Metafunc) -> None:
    """Give mlx_device its cases. Its devices are real even in a simulated run."""
    if not is_ours_to_parametrize(metafunc, "mlx_device"):
        return
    config = metafunc.config
    try:
        hardware = real_machine(config)
    except pytest.UsageError:
        return  # the fixture reports it, once
    wanted = get_options(config).device
    # A GPU that should work shows a skip, or half of the test would go missing in silence.
    if wanted == "auto" and not (hardware.has_gpu or hardware.apple_silicon or hardware.gpu_error):
        wanted = "cpu"
    cases = []
    for name in _DEVICES:
        if wanted in ("auto", name):
            reason = _unusable(config, name)
            cases.append(pytest.param(name, marks=pytest.mark.skip(reason) if reason else ()))
    metafunc.parametrize("mlx_device", cases, indirect=True)


def chosen_device(request: pytest.FixtureRequest) -> str:
    """Return this case's device, "gpu" or "cpu". Skip the test if it cannot be used."""
    with stopping_on_usage_error(request.session):
        real_machine(request.config)
    if not hasattr(request, "param"):
        pytest.fail(
            "mlx_device runs a test once a device, so it must be an argument of a pytest test or fixture; "
            "unittest methods and getfixturevalue cannot be parametrized",
            pytrace=False,
        )
    name = values.parse_choice(request.param, _DEVICES)
    reason = _unusable(request.config, name)
    if reason:
        pytest.skip(reason)
    return name


def _unusable(config: pytest.Config, name: str) -> str | None:
    hardware = real_machine(config)
    reason = mlx_problem(hardware)
    if not reason and name == "gpu" and not hardware.has_gpu:
        reason = gpu_problem(hardware)
    return reason and hardware_reason(config, reason)
