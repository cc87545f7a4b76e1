"""The published peak that bandwidth is judged against."""

from dataclasses import dataclass

from pytest_mlx.options import Options
from vllm_mlx.hardware import HardwareInfo


@dataclass(frozen=True)
class Peak:
    gbs: float
    floor_gbs: float  # the lowest bin's, when the bin is uncertain
    source: str

    @property
    def uncertain(self) -> bool:
        return self.floor_gbs != self.gbs


def find_peak(hardware: HardwareInfo, device: str, options: Options) -> Peak | None:
    if options.simulate is not None:
        return None
    if options.peak_bandwidth_gbs:
        return Peak(options.peak_bandwidth_gbs, options.peak_bandwidth_gbs, "--mlx-peak-bandwidth")
    gbs = hardware.memory_bandwidth_gbs
    # Apple's CPU shares the GPU's memory; an NVIDIA card's peak says nothing of the host's.
    if gbs is None or not (hardware.apple_silicon or device == "gpu"):
        return None
    source = f"the {hardware.chip_name} profile" if hardware.apple_silicon else "NVML"
    return Peak(gbs, hardware.min_bandwidth_gbs or gbs, source)
