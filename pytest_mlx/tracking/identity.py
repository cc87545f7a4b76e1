"""What makes two machines, or two workloads, the same."""

import hashlib
import json

from pytest_mlx.tracking.records import Result
from vllm_mlx.hardware import HardwareInfo


def machine_facts(hardware: HardwareInfo) -> dict[str, object]:
    """What the machine is. Versions stay out, so that a slower release is compared with the one before."""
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


def machine_key(hardware: HardwareInfo) -> str:
    """It is part of stored file names: it must never change."""
    return hashlib.sha256(json.dumps(list(machine_facts(hardware).values())).encode()).hexdigest()[:10]


def machine_label(hardware: HardwareInfo) -> str:
    name = hardware.chip_name if hardware.apple_silicon else hardware.device_name or hardware.processor
    parts = (
        " ".join((name or "unknown machine").split()) + (" (virtual)" if hardware.virtual else ""),
        hardware.gpu_cores and f"{hardware.gpu_cores} GPU cores",
        hardware.cpu_cores and f"{hardware.cpu_cores} CPU{'s' * (hardware.cpu_cores != 1)}",
        hardware.total_memory_gb and f"{round(hardware.total_memory_gb)} GiB",
        not hardware.virtual and hardware.model,
    )
    return ", ".join(part for part in parts if part)


def same_workload(one: Result, other: Result) -> bool:
    return (one.device, one.workload) == (other.device, other.workload)
