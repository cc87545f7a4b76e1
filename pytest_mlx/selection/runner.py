"""The start of a run that has one of our flags: checking the machine, and saying what it is."""

from __future__ import annotations

import pytest

from pytest_mlx.machine.current import benchmark_device, chip_table, machine
from pytest_mlx.machine.description import describe
from pytest_mlx.options import get_options


def check_runner(config: pytest.Config) -> None:
    options, hardware = get_options(config), machine(config)
    if options.expect is not None:
        from pytest_mlx.selection.specs import parse_specs

        try:
            expected = parse_specs([options.expect], chip_table(config))
        except ValueError as error:
            raise pytest.UsageError(f"--mlx-expect: {error}") from None
        if not expected.matches(hardware.chip):
            raise pytest.UsageError(f"--mlx-expect: needs {expected}; this is {describe(hardware)}")
    if options.device == "gpu":
        benchmark_device(config)


class RunnerHeader:
    def __init__(self, config: pytest.Config) -> None:
        hardware = machine(config)
        version = f", MLX {hardware.mlx_version}" if hardware.mlx_version else ""
        self._line = f"mlx: {describe(hardware)}{version}"
        self._simulated = hardware.simulated

    def pytest_report_header(self) -> str:
        return self._line

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        # -q hides the header, and a simulated run must never pass for a real one.
        if self._simulated and (terminalreporter.no_header or not terminalreporter.showheader):
            terminalreporter.write_line(self._line)
