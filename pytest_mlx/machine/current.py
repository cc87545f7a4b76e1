"""The machine of a pytest run, real or simulated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_mlx.conflict import refuse_conflict
from pytest_mlx.machine.description import gpu_problem, mlx_problem
from pytest_mlx.options import get_options

if TYPE_CHECKING:
    from pytest_mlx.hardware import HardwareInfo
    from pytest_mlx.hardware.chips import ChipTable

_CHIPS: pytest.StashKey[ChipTable] = pytest.StashKey()
_REAL: pytest.StashKey[HardwareInfo] = pytest.StashKey()
_SIMULATED: pytest.StashKey[HardwareInfo] = pytest.StashKey()


def check_no_conflict() -> None:
    try:
        refuse_conflict()
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def chip_table(config: pytest.Config) -> ChipTable:
    """The built-in table with the project's mlx_chips applied."""
    if _CHIPS not in config.stash:
        check_no_conflict()
        from pytest_mlx.machine.user_chips import extended_table

        try:
            config.stash[_CHIPS] = extended_table(config.getini("mlx_chips"))
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(f"mlx_chips: {error}") from None
    return config.stash[_CHIPS]


def real_machine(config: pytest.Config) -> HardwareInfo:
    if _REAL not in config.stash:
        chips = chip_table(config)
        from pytest_mlx.hardware.detect import detect
        from pytest_mlx.hardware.probe import probe

        config.stash[_REAL] = detect(probe(), chips)
    return config.stash[_REAL]


def reuse_machine(config: pytest.Config, hardware: HardwareInfo) -> None:
    """Spare a process the probes that another has just run in the same environment."""
    config.stash[_REAL] = hardware


def machine(config: pytest.Config) -> HardwareInfo:
    """The machine that tests are selected for: the simulated one under --mlx-simulate."""
    options = get_options(config)
    if options.simulate is None:
        return real_machine(config)
    if _SIMULATED not in config.stash:
        chips = chip_table(config)
        from pytest_mlx.machine.simulation import simulate

        try:
            config.stash[_SIMULATED] = simulate(options.simulate, options.simulate_folder, chips)
        except ValueError as error:
            raise pytest.UsageError(f"--mlx-simulate: {error}") from None
    return config.stash[_SIMULATED]


def machine_if_used(config: pytest.Config) -> HardwareInfo | None:
    return config.stash.get(_SIMULATED, None) or config.stash.get(_REAL, None)


@contextlib.contextmanager
def stopping_on_usage_error(session: pytest.Session) -> Iterator[None]:
    """Inside a test: fail it and end the run, rather than repeat one error for every test."""
    try:
        yield
    except pytest.UsageError as error:
        session.shouldfail = "pytest-mlx cannot go on"
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def benchmark_device(config: pytest.Config) -> str:
    """The real device that --mlx-device names: "gpu" or "cpu". It never falls back in silence."""
    hardware, wanted = real_machine(config), get_options(config).device
    if problem := mlx_problem(hardware):
        raise pytest.UsageError(problem)
    if wanted == "cpu":
        return "cpu"
    if hardware.has_gpu:
        return "gpu"
    if wanted == "gpu" or hardware.apple_silicon or hardware.gpu_error:
        raise pytest.UsageError(f"--mlx-device={wanted}: {gpu_problem(hardware)}")
    return "cpu"
