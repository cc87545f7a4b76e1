"""What makes two machines the same."""

import hashlib
import json

from pytest_mlx.hardware import HardwareInfo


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
