"""What makes two machines the same."""

import hashlib
import json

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
