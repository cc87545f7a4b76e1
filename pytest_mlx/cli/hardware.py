"""pytest-mlx hardware: this machine, or a machine file."""

import json
from argparse import Namespace

from pytest_mlx.cli import Project
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import extended_table
from pytest_mlx.hardware.detect import detect, read_machine_file
from pytest_mlx.hardware.probes import probe
from pytest_mlx.machine import describe_peak, mlx_problem

_YES_NO = {True: "yes", False: "no", None: "unknown"}


def hardware(arguments: Namespace) -> int:
    snapshot = read_machine_file(arguments.file) if arguments.file else probe()
    if arguments.raw:
        print(snapshot.to_json())
        return 0
    project = Project()
    lines = project.ini.get("mlx_chips", "")
    try:
        chips = extended_table(lines if isinstance(lines, list) else str(lines).splitlines())
    except ValueError as error:
        raise ValueError(f"{project.inifile}: mlx_chips: {error}") from None
    found = detect(snapshot, chips)
    if arguments.json:
        print(json.dumps(vars(found), indent=1))
        return 0
    for label, fact in _rows(found).items():
        if fact:
            print(f"{label:<14}{fact}")
    return 0


def _rows(found: HardwareInfo) -> dict[str, object]:
    """Return each label's fact. One that is false is left out."""
    apple = found.apple_silicon
    system = "macOS" if found.system == "Darwin" else found.system
    tiers = ", ".join(f"{cores} {name}" for name, cores in found.cpu_tiers.items())
    bandwidth = "unknown: add this chip to mlx_chips" if apple else "unknown"
    if found.memory_bandwidth_gbs:
        bandwidth = describe_peak(found)
    unknown_cores = f"unknown, at least {found.min_gpu_cores}" if found.min_gpu_cores else "unknown"
    return {
        "Chip": found.chip_name if apple else f"{found.chip_name} (not an Apple Silicon Mac)",
        "Model": found.model,
        "Processor": not apple and found.processor,
        "System": " ".join(filter(None, (system, found.os_version))),
        "Virtual": _YES_NO[found.virtual],
        "Rosetta": found.rosetta and "yes: MLX needs an arm64 Python",
        "CPU cores": f"{found.cpu_cores} ({tiers})" if tiers else found.cpu_cores,
        "GPU": found.has_gpu and found.device_name,
        "GPU fault": found.gpu_error,
        "Matrix units": apple and _YES_NO[found.nax],
        "GPU cores": apple and (found.gpu_cores or unknown_cores),
        "Memory": _gib(found.total_memory_gb) or "unknown",
        "GPU memory": not apple and _gib(found.gpu_memory_gb),
        "Working set": _gib(found.max_working_set_gb),
        "Buffer limit": _gib(found.max_buffer_gb),
        "Wired limit": _gib(found.wired_limit_gb),
        "Bandwidth": bandwidth,
        "Power": ", ".join(
            filter(None, (found.power_source, "low-power mode" if found.low_power_mode else ""))
        ),
        "Backend": mlx_problem(found) if found.mlx_error else found.backend or "unknown",
        "MLX": found.mlx_version,
    }


def _gib(size_gb: float | None) -> str | None:
    return f"{round(size_gb, 2):g} GiB" if size_gb else None
