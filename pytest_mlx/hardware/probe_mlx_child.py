"""The script that probe_mlx() runs. Each section is printed at once, so a later crash cannot lose it."""

import json
import sys
from typing import Any

# Identifiers stay out of files that people attach to bug reports; free memory is no fact about a machine.
_LEFT_OUT = ("uuid", "pci_bus_id", "free_memory")


def report(**sections: dict[str, Any]) -> None:
    print(sys.argv[1] + json.dumps(sections), flush=True)


def ask_mlx() -> dict[str, Any]:
    import mlx.core as mx

    metal = mx.metal.is_available()  # a constant of the build
    gpu: dict[str, Any] = mx.device_info(mx.gpu) if mx.device_count(mx.gpu) else {}
    if metal and not gpu:  # the Metal build keeps even the CPU's arrays in Metal's buffers
        raise RuntimeError("no Metal device is available")
    with mx.stream(mx.cpu):
        mx.eval(mx.array([1]) + 1)
    facts = {"version": getattr(mx, "__version__", None), "backend": "cpu"}
    if not gpu:
        report(mlx=facts)
        return gpu

    # A listed GPU counts only once it has run a kernel. The parent fills in the error if that crashes.
    report(mlx=facts | {"gpu_error": ""}, gpu={key: gpu[key] for key in gpu if key not in _LEFT_OUT})
    try:
        with mx.stream(mx.gpu):
            mx.eval(mx.array([1]) + 1)
    except Exception as error:
        report(mlx=facts | {"gpu_error": one_line(error)})
        return {}
    if metal and hasattr(mx.metal, "is_nax_available"):
        facts["nax"] = mx.metal.is_nax_available()
    report(mlx=facts | {"backend": "metal" if metal else "cuda"})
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


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


if __name__ == "__main__":
    try:
        device = ask_mlx()
    except Exception as failure:
        if isinstance(failure, ModuleNotFoundError) and failure.name in ("mlx", "mlx.core"):
            report(mlx={"error": "MLX is not installed"})
        else:
            report(mlx={"error": f"MLX cannot start: {one_line(failure)}"})
    else:
        if "pci_bus_id" in device:
            ask_nvml(device["pci_bus_id"])
