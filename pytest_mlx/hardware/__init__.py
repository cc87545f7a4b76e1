"""What this machine is: probes yield a raw Snapshot, and a pure function turns it into HardwareInfo."""

from pytest_mlx.hardware.detect import detect
from pytest_mlx.hardware.info import HardwareInfo
from pytest_mlx.hardware.probes import available_memory_bytes, probe, probe_host

__all__ = ["HardwareInfo", "available_memory_bytes", "detect_hardware", "detect_host"]


def detect_hardware() -> HardwareInfo:
    """This machine. It is probed once a process, with MLX in a child process so that it cannot crash ours."""
    return detect(probe())


def detect_host() -> HardwareInfo:
    """This machine, less what only MLX can tell: the back end and the GPU's name and limits."""
    return detect(probe_host())
