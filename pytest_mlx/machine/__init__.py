"""What makes two machines the same, and a machine in words. The run's own machine is in `current`."""

import hashlib
import json
import re

from pytest_mlx.hardware import HardwareInfo

ESTIMATED = "estimated"  # in place of the model of a machine that a run has only estimated


def machine_facts(hardware: HardwareInfo) -> dict[str, object]:
    """Return what the machine is. Versions stay out, so that a slower release is compared with the last."""
    return _hardware_facts(hardware) | {"macOS": virtual_macos(hardware)}


def machine_key(hardware: HardwareInfo) -> str:
    macos = virtual_macos(hardware)
    return hardware_key(hardware) + (f"-macos-{macos}" if macos else "")


def virtual_macos(hardware: HardwareInfo) -> str | None:
    """Return a virtual Mac's major version. MLX ships other kernels for each, and CI runs several at once."""
    if hardware.macos and hardware.virtual and hardware.os_version:
        return hardware.os_version.partition(".")[0]
    return None


def _hardware_facts(hardware: HardwareInfo) -> dict[str, object]:
    # A guest's kernel keeps a slightly different amount of memory on each boot.
    memory_gb = None if hardware.total_memory_gb is None else round(hardware.total_memory_gb)
    return {
        "chip": hardware.chip_name if hardware.apple_silicon else hardware.processor,
        "GPU cores": hardware.gpu_cores,
        "model": hardware.model,
        "CPU cores": hardware.cpu_cores,
        "memory": memory_gb,
        "backend": hardware.backend,
        "device": hardware.device_name,
        "virtual": hardware.virtual,
    }


def hardware_key(hardware: HardwareInfo) -> str:
    """It is part of stored file names: it must never change."""
    return hashlib.sha256(json.dumps(list(_hardware_facts(hardware).values())).encode()).hexdigest()[:10]


def mlx_problem(hardware: HardwareInfo) -> str | None:
    """Why MLX does not run on this machine and what to do, in one line; None if it runs."""
    if hardware.backend:
        return None
    if hardware.rosetta:
        advice = "this Python runs under Rosetta, and MLX needs an arm64 Python: install one, then pytest-mlx"
    elif re.search("(?i)no Metal device|Failed to load device", hardware.mlx_error or ""):
        advice = "MLX needs one even for the CPU: run outside any sandbox, or on another runner"
    elif hardware.apple_silicon and re.match(r"1[1-3]\b", hardware.os_version or ""):
        advice = f"MLX needs macOS 14 or later, and this is {hardware.os_version}"
    elif hardware.apple_silicon:
        advice = "install it with: pip install --upgrade mlx"
    elif hardware.system == "Linux":
        advice = 'install it with: pip install "pytest-mlx[cpu]", or "pytest-mlx[cuda]" for an NVIDIA GPU'
    else:
        advice = 'it needs Apple Silicon, or Linux with: pip install "pytest-mlx[cpu]"'
    return f"{hardware.mlx_error or 'MLX cannot start'}; {advice}"


def gpu_problem(hardware: HardwareInfo) -> str:
    if hardware.gpu_error:
        return f"this machine's GPU cannot run a kernel ({hardware.gpu_error}); --mlx-device=cpu uses the CPU"
    if hardware.apple_silicon:
        return "MLX sees no Metal device on this Mac; --mlx-device=cpu uses the CPU"
    return 'MLX sees no GPU; an NVIDIA one needs: pip install "pytest-mlx[cuda]"'


def describe(hardware: HardwareInfo) -> str:
    """One line, like "M3 Max, 40 GPU cores, 128 GiB, 400 GB/s, metal"."""
    parts = [short_name(hardware)]
    if hardware.gpu_cores:
        parts.append(f"{hardware.gpu_cores} GPU cores")
    elif hardware.cpu_cores and not (hardware.apple_silicon or hardware.has_gpu):
        parts.append(f"{hardware.cpu_cores} CPU core{'s' * (hardware.cpu_cores != 1)}")
    memory_gb = hardware.gpu_memory_gb if hardware.backend == "cuda" else hardware.total_memory_gb
    if memory_gb:
        parts.append(f"{round(memory_gb, 1):g} GiB")
    if hardware.memory_bandwidth_gbs:
        parts.append(describe_peak(hardware))
    if hardware.rosetta:
        parts.append("under Rosetta")
    if hardware.backend or hardware.mlx_error:
        parts.append(hardware.backend or "no MLX")
    if hardware.model == ESTIMATED:
        return f"{', '.join(parts)} ({ESTIMATED})"
    return ("simulated " if hardware.simulated else "") + ", ".join(parts)


def short_name(hardware: HardwareInfo) -> str:
    """Like "M1 (virtual)"; off Apple Silicon, the name of the GPU or the processor."""
    if hardware.apple_silicon:
        name = hardware.chip_name
    else:
        name = hardware.device_name or hardware.processor or "an unknown machine"
    return " ".join(name.split()) + (" (virtual)" if hardware.virtual else "")


def describe_peak(hardware: HardwareInfo) -> str:
    if hardware.bandwidth_uncertain:
        return f"{hardware.min_bandwidth_gbs:g} to {hardware.memory_bandwidth_gbs:g} GB/s (bin uncertain)"
    return f"{hardware.memory_bandwidth_gbs:g} GB/s"


def machine_label(hardware: HardwareInfo) -> str:
    """Return the facts by which a history tells one machine from another."""
    macos = virtual_macos(hardware)
    parts = (
        short_name(hardware),
        hardware.gpu_cores and f"{hardware.gpu_cores} GPU cores",
        hardware.cpu_cores and f"{hardware.cpu_cores} CPU{'s' * (hardware.cpu_cores != 1)}",
        hardware.total_memory_gb and f"{round(hardware.total_memory_gb)} GiB",
        (hardware.model == ESTIMATED or not hardware.virtual) and hardware.model,
        macos and f"macOS {macos}",
    )
    return ", ".join(part for part in parts if part)
