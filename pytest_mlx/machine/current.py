"""The machine of a pytest run, real or simulated."""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import ChipTable, extended_table, known_tiers, parse_chip, suggestion
from pytest_mlx.hardware.detect import VIRTUAL_SUFFIX, Snapshot, detect, read_machine_file
from pytest_mlx.hardware.probes import probe
from pytest_mlx.machine import gpu_problem, mlx_problem
from pytest_mlx.options import get_options

_CHIPS = pytest.StashKey[ChipTable]()
_REAL = pytest.StashKey[HardwareInfo]()
_SIMULATED = pytest.StashKey[HardwareInfo]()
_LINUX = {
    "cuda": Snapshot("Linux", mlx={"backend": "cuda"}, gpu={"device_name": "NVIDIA GPU"}),
    "cpu": Snapshot("Linux", mlx={"backend": "cpu"}, host={"cpu_model": "Linux CPU"}),
}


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
    """Return the machine that tests are selected for: the simulated one under --mlx-simulate."""
    options = get_options(config)
    if options.simulate is None:
        return real_machine(config)
    if _SIMULATED not in config.stash:
        chips = chip_table(config)
        try:
            snapshot = _simulated(options.simulate, options.simulate_folder, chips)
        except ValueError as error:
            raise pytest.UsageError(f"--mlx-simulate: {error}") from None
        config.stash[_SIMULATED] = replace(detect(snapshot, chips), simulated=True)
    return config.stash[_SIMULATED]


def _simulated(text: str, folder: Path, chips: ChipTable) -> Snapshot:
    """Return the facts that a chip's name, "cuda", "cpu" or a machine file stands for."""
    name, virtual = VIRTUAL_SUFFIX.subn("", text)
    chip = parse_chip(name)
    if chip and chip.tier in known_tiers(chips):
        brand = f"Apple {chip.name} (Virtual)" if virtual else f"Apple {chip.name}"
        return Snapshot(
            "Darwin", "arm64", sysctl={"machdep.cpu.brand_string": brand}, mlx={"backend": "metal"}
        )
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for an unknown user)
    if text.lower() in _LINUX and not path.is_file():
        return _LINUX[text.lower()]
    if path.suffix or os.sep in text or os.path.lexists(path):
        return read_machine_file(path)
    raise ValueError(
        f"{name.strip()!r:.60} is not a chip name{suggestion(name, chips)} "
        '(it takes one chip, such as "M3 Max", cuda, cpu or a machine file)'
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
