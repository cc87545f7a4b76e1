"""The machine of a pytest run, real or simulated."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from dataclasses import replace

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import ChipTable, extended_table
from pytest_mlx.hardware.detect import detect
from pytest_mlx.hardware.machines import read_hardware
from pytest_mlx.hardware.probes import probe
from pytest_mlx.machine import ESTIMATED, gpu_problem, mlx_problem
from pytest_mlx.options import get_options

_CHIPS = pytest.StashKey[ChipTable]()
_REAL = pytest.StashKey[HardwareInfo]()
_SIMULATED = pytest.StashKey[HardwareInfo]()


def check_no_conflict() -> None:
    """Refuse to run beside vllm-mlx, another project on PyPI: one has overwritten files of the other."""
    for other in importlib.metadata.distributions(name="vllm-mlx"):
        raise pytest.UsageError(
            f"pytest-mlx cannot share an environment with vllm-mlx {other.version}: both install a package "
            "named vllm_mlx. Use separate environments, or uninstall vllm-mlx and then reinstall pytest-mlx."
        )


def chip_table(config: pytest.Config) -> ChipTable:
    """Return the built-in table with the project's mlx_chips applied."""
    if _CHIPS not in config.stash:
        check_no_conflict()
        try:
            config.stash[_CHIPS] = extended_table(config.getini("mlx_chips"))
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(f"mlx_chips: {error}") from None
    return config.stash[_CHIPS]


def real_machine(config: pytest.Config) -> HardwareInfo:
    if _REAL not in config.stash:
        chips = chip_table(config)
        config.stash[_REAL] = detect(probe(), chips)
    return config.stash[_REAL]


def reuse_machine(config: pytest.Config, hardware: HardwareInfo) -> None:
    """Spare a process the probes that another has just run in the same environment."""
    config.stash[_REAL] = hardware


def machine(config: pytest.Config) -> HardwareInfo:
    """Return the machine that tests are selected for: that of --mlx-simulate or --mlx-estimate, if any."""
    options = get_options(config)
    if options.simulate is None:
        return real_machine(config)
    if _SIMULATED not in config.stash:
        try:
            hardware = read_hardware(options.simulate, options.simulate_folder, chip_table(config))
        except ValueError as error:
            raise pytest.UsageError(f"--mlx-simulate: {error}") from None
        config.stash[_SIMULATED] = hardware
    return config.stash[_SIMULATED]


def estimate_for(config: pytest.Config, hardware: HardwareInfo) -> None:
    """Select tests for it. Its model tells it from the real machine, whose history must stay apart."""
    config.stash[_SIMULATED] = replace(
        hardware, model=ESTIMATED, mlx_version=real_machine(config).mlx_version
    )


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
