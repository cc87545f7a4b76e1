"""The small, stable front for hardware detection and measuring. It needs neither pytest, vLLM nor torch."""

import logging
from typing import Any

from pytest_mlx.files import MIB
from pytest_mlx.hardware import HardwareInfo, detect_hardware, detect_host
from pytest_mlx.hardware.chips import builtin_chips, top_bin

__all__ = [
    "HARDWARE_PROFILES",
    "HardwareInfo",
    "benchmark_memory_bandwidth",
    "detect_hardware",
    "get_optimization_status",
    "get_system_memory_gb",
    "logger",
    "measure_memory_bandwidth",
]

logger = logging.getLogger(__name__)

# The top bin of each chip. "M4 Ultra" never shipped; it is kept for programs that look it up.
HARDWARE_PROFILES: dict[str, dict[str, Any]] = {
    name: {"bandwidth": top_bin(bins).bandwidth_gbs, "gpu_cores": top_bin(bins).gpu_cores}
    for name, bins in builtin_chips().items()
}


def get_system_memory_gb() -> float:
    """In GiB; inside a container, its limit."""
    memory_gb = detect_host().total_memory_gb
    if memory_gb is None:
        raise RuntimeError("the size of this machine's memory could not be read")
    return memory_gb


def measure_memory_bandwidth() -> dict[int, float]:
    """GB/s of `a + b` on MLX's default device, by the bytes in each array. The last is beyond the caches."""
    hardware = detect_hardware()
    if hardware.backend is None:
        raise RuntimeError(f'{hardware.mlx_error}; install it with: pip install "pytest-mlx[cpu]"')
    from pytest_mlx.measure.bandwidth import bandwidth_kernel
    from pytest_mlx.measure.device import Target, default_device_name, measuring_on
    from pytest_mlx.measure.kernel import measure_kernel

    target = Target(hardware, default_device_name())
    rates = {}
    with measuring_on(target):
        for size in (MIB, 4 * MIB, 16 * MIB, target.array_bytes):
            rates[size] = measure_kernel(bandwidth_kernel("add", target, size), target).bandwidth_gbs
            logger.debug("a + b on %d MiB arrays: %.1f GB/s", size // MIB, rates[size])
    return rates


def benchmark_memory_bandwidth() -> dict[str, str]:
    """measure_memory_bandwidth() for people: {"1MB": "351.2 GB/s", ...}."""
    return {f"{size // MIB}MB": f"{rate:.1f} GB/s" for size, rate in measure_memory_bandwidth().items()}


def get_optimization_status() -> dict[str, dict[str, Any]]:
    """The hardware, MLX's memory counters (None without MLX) and what mlx-lm can use here."""
    hardware = detect_hardware()
    memory: dict[str, int | None] = dict.fromkeys(("active_bytes", "cache_bytes", "peak_bytes"))
    features = dict.fromkeys(
        ("flash_attention", "metal_kernels", "kv_cache", "quantization"), "not available"
    )
    if hardware.backend:
        import mlx.core as mx

        memory.update(
            active_bytes=mx.get_active_memory(),
            cache_bytes=mx.get_cache_memory(),
            peak_bytes=mx.get_peak_memory(),
        )
        features.update(_features(hardware))
    return {
        "hardware": {
            "chip": hardware.chip_name,
            "total_memory_gb": hardware.total_memory_gb,
            "memory_bandwidth_gbs": hardware.memory_bandwidth_gbs,
            "gpu_cores": hardware.gpu_cores,
            "device_name": hardware.device_name,
        },
        "mlx_memory": memory,
        "mlx_lm_features": features,
    }


def _features(hardware: HardwareInfo) -> dict[str, str]:
    import importlib.util

    metal = hardware.backend == "metal"
    has_mlx_lm = importlib.util.find_spec("mlx_lm") is not None
    return {
        # On a CPU, MLX's attention function is a chain of plain operations, not a fused kernel.
        "flash_attention": "built-in" if hardware.has_gpu else "not available",
        "metal_kernels": "built-in" if metal else f"not available (MLX runs on {hardware.backend} here)",
        "kv_cache": "managed by mlx-lm" if has_mlx_lm else "not available (mlx-lm is not installed)",
        "quantization": f"4-bit and 8-bit weights, on {hardware.backend}",
    }
