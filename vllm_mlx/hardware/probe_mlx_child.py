"""The script that probe_mlx runs. Each section is printed at once, so a later crash cannot lose it."""

import json
import re
import sys
from typing import Any

# Identifiers stay out of files that people attach to bug reports; free memory is no fact about a machine.
_LEFT_OUT = ("uuid", "pci_bus_id", "free_memory")


def report(**sections: dict[str, Any]) -> None:
    print(sys.argv[1] + json.dumps(sections), flush=True)


def ask_mlx() -> dict[str, Any]:
    import mlx.core as mx

    gpu: dict[str, Any] = dict(mx.device_info(mx.gpu)) if mx.device_count(mx.gpu) else {}
    backend = "cpu" if not gpu else "metal" if mx.metal.is_available() else "cuda"
    with mx.stream(mx.cpu):
        mx.eval(mx.array([1]) + 1)
    report(
        mlx={"version": getattr(mx, "__version__", None), "backend": backend},
        gpu={key: value for key, value in gpu.items() if key not in _LEFT_OUT},
    )
    return gpu


def ask_nvml(pci_bus_id: str) -> None:
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
    try:
        partitioned = pynvml.nvmlDeviceGetMigMode(card)[0]
    except pynvml.NVMLError_NotSupported:
        partitioned = False
    if not partitioned:  # a MIG slice has only a part of the card's bus
        clock = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
        report(
            nvml={"bus_width_bits": pynvml.nvmlDeviceGetMemoryBusWidth(card), "max_memory_clock_mhz": clock}
        )


def describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("mlx", "mlx.core"):
        return "MLX is not installed"
    return "MLX cannot start: " + re.sub(r"\s+", " ", str(error))[:200]


if __name__ == "__main__":
    try:
        device = ask_mlx()
    except Exception as failure:
        report(mlx={"error": describe(failure)})
    else:
        if "pci_bus_id" in device:
            ask_nvml(device["pci_bus_id"])
