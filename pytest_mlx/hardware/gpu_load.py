"""How busy the GPU is with other work."""

import contextlib
import re

from pytest_mlx.hardware.info import HardwareInfo
from pytest_mlx.hardware.probe_macos import run_tool

# The parent class of both Apple's GPUs and a guest's paravirtual one.
_IOREG = ("/usr/sbin/ioreg", "-r", "-c", "IOAccelerator", "-d", "1", "-w", "0")


def gpu_load_percent(hardware: HardwareInfo) -> int | None:
    """Return the GPU's utilization right now, or None if it cannot be read."""
    if hardware.backend == "metal":
        return parse_ioreg_load(run_tool(_IOREG))
    return _nvml_load() if hardware.backend == "cuda" else None


def parse_ioreg_load(output: str) -> int | None:
    found = re.search(r'"Device Utilization %"\s*=\s*(\d+)', output)
    return int(found[1]) if found else None


def _nvml_load() -> int | None:
    with contextlib.suppress(ImportError):
        import mlx.core as mx
        import pynvml

        with contextlib.suppress(pynvml.NVMLError, KeyError):
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByPciBusId(mx.device_info(mx.Device(mx.gpu))["pci_bus_id"])
            return int(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
    return None
