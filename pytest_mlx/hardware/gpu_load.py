"""How busy the GPU is with other work."""

import contextlib

from pytest_mlx.hardware import HardwareInfo, probes

# The parent class of both Apple's GPUs and a guest's paravirtual one.
_IOREG = "/usr/sbin/ioreg -r -c IOAccelerator -d 1 -w 0"


def gpu_load_percent(hardware: HardwareInfo) -> int | None:
    """Return the GPU's utilization right now, or None if it cannot be read."""
    if hardware.backend == "metal":
        return probes.find_number(r'"Device Utilization %"\s*=\s*(\d+)', probes.run_tool(_IOREG))
    if hardware.backend == "cuda":
        with contextlib.suppress(ImportError):
            import mlx.core as mx
            import pynvml

            with contextlib.suppress(pynvml.NVMLError, KeyError):
                pynvml.nvmlInit()
                card = pynvml.nvmlDeviceGetHandleByPciBusId(mx.device_info(mx.Device(mx.gpu))["pci_bus_id"])
                return int(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
    return None
