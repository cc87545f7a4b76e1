"""The machine that --mlx-simulate names."""

import os
import re
from dataclasses import replace
from pathlib import Path

from pytest_mlx.hardware.chips import ChipTable
from pytest_mlx.hardware.detect import detect
from pytest_mlx.hardware.info import HardwareInfo
from pytest_mlx.hardware.snapshot import Snapshot, read_machine_file
from pytest_mlx.machine.chip_names import parse_name

_VIRTUAL = re.compile(r"\(\s*virtual\s*\)$", re.IGNORECASE)
_LINUX = {
    "cuda": Snapshot(system="Linux", mlx={"backend": "cuda"}, gpu={"device_name": "NVIDIA GPU"}),
    "cpu": Snapshot(system="Linux", mlx={"backend": "cpu"}, host={"cpu_model": "Linux CPU"}),
}


def simulate(text: str, folder: Path, chips: ChipTable) -> HardwareInfo:
    """From a chip's name, "cuda", "cpu" or a machine file. Raises ValueError."""
    return replace(detect(_snapshot(text, folder, chips), chips), simulated=True)


def _snapshot(text: str, folder: Path, chips: ChipTable) -> Snapshot:
    name, virtual = _VIRTUAL.subn("", text)
    try:
        chip = parse_name(name, chips)
    except ValueError as error:
        path = folder / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for an unknown user)
        if text.lower() in _LINUX and not path.is_file():
            return _LINUX[text.lower()]
        if path.suffix or os.sep in text or os.path.lexists(path):
            return read_machine_file(path)
        raise ValueError(
            f'{error} (it takes one chip, such as "M3 Max", cuda, cpu or a machine file)'
        ) from None
    brand = f"Apple {chip.name}" + " (Virtual)" * virtual
    return Snapshot(
        system="Darwin", machine="arm64", sysctl={"machdep.cpu.brand_string": brand}, mlx={"backend": "metal"}
    )
