"""pytest-mlx hardware: this machine, or a machine file."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from pytest_mlx.cli.project import Project
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import ChipTable, extended_table
from pytest_mlx.hardware.detect import detect, read_machine_file
from pytest_mlx.hardware.probes import probe
from pytest_mlx.machine.description import describe_peak, mlx_problem

_UNKNOWN = "unknown"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print HardwareInfo's fields.")
    form.add_argument("--raw", action="store_true", help="Print a machine file, as for a bug report.")
    parser.add_argument("--from", dest="file", type=Path, metavar="FILE", help="Read this machine file.")


def run(arguments: argparse.Namespace) -> int:
    snapshot = read_machine_file(arguments.file.expanduser()) if arguments.file else probe()
    if arguments.raw:
        print(snapshot.to_json())
        return 0
    hardware = detect(snapshot, _project_chips())
    if arguments.json:
        print(json.dumps(asdict(hardware), indent=1))
    else:
        print("\n".join(f"{label:<14}{text}" for label, text in _rows(hardware).items() if text))
    return 0


def _project_chips() -> ChipTable:
    project = Project()
    lines = project.ini.get("mlx_chips", "")
    try:
        return extended_table(lines if isinstance(lines, list) else str(lines).splitlines())
    except ValueError as error:
        raise ValueError(f"{project.inifile}: mlx_chips: {error}") from None


def _rows(hardware: HardwareInfo) -> dict[str, str | None]:
    apple = hardware.apple_silicon
    system = "macOS" if hardware.system == "Darwin" else hardware.system
    return {
        "Chip": hardware.chip_name if apple else f"{hardware.chip_name} (not an Apple Silicon Mac)",
        "Model": hardware.model,
        "Processor": None if apple else hardware.processor,
        "System": " ".join(filter(None, (system, hardware.os_version))),
        "Virtual": {True: "yes", False: "no", None: _UNKNOWN}[hardware.virtual],
        "Rosetta": "yes: MLX needs an arm64 Python" if hardware.rosetta else None,
        "CPU cores": _cpu_cores(hardware),
        "GPU": hardware.device_name if hardware.has_gpu else None,
        "GPU fault": hardware.gpu_error,
        "Matrix units": {True: "yes", False: "no", None: _UNKNOWN}[hardware.nax] if apple else None,
        "GPU cores": _gpu_cores(hardware) if apple else None,
        "Memory": _gib(hardware.total_memory_gb) or _UNKNOWN,
        "GPU memory": None if apple else _gib(hardware.gpu_memory_gb),
        "Working set": _gib(hardware.max_working_set_gb),
        "Buffer limit": _gib(hardware.max_buffer_gb),
        "Wired limit": _gib(hardware.wired_limit_gb),
        "Bandwidth": describe_peak(hardware)
        if hardware.memory_bandwidth_gbs
        else _UNKNOWN + ": add this chip to mlx_chips" * apple,
        "Power": ", ".join(
            filter(None, (hardware.power_source, "low-power mode" * bool(hardware.low_power_mode)))
        ),
        "Backend": mlx_problem(hardware) if hardware.mlx_error else hardware.backend or _UNKNOWN,
        "MLX": hardware.mlx_version,
    }


def _cpu_cores(hardware: HardwareInfo) -> str | None:
    tiers = ", ".join(f"{cores} {name}" for name, cores in hardware.cpu_tiers.items())
    return f"{hardware.cpu_cores}" + (f" ({tiers})" if tiers else "") if hardware.cpu_cores else None


def _gpu_cores(hardware: HardwareInfo) -> str:
    if hardware.gpu_cores:
        return str(hardware.gpu_cores)
    return f"{_UNKNOWN}, at least {hardware.min_gpu_cores}" if hardware.min_gpu_cores else _UNKNOWN


def _gib(size_gb: float | None) -> str | None:
    return f"{round(size_gb, 2):g} GiB" if size_gb else None
