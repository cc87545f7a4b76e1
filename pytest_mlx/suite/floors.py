"""The shares of a device's published peak that the built-in bandwidth kernels must reach."""

from dataclasses import dataclass

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.judge.limits import Peak
from pytest_mlx.report.formatting import percent, significant
from pytest_mlx.report.wording import describe_peak

# Healthy Apple GPUs reach 73 to 96% of peak; their CPUs, and VMs, may reach only a third.
BEST_FLOOR = 0.6
KERNEL_FLOOR = 0.3


@dataclass(frozen=True)
class Floors:
    peak: Peak | None
    best: float | None = None  # shares of the peak
    each: float | None = None
    why_none: str = ""


def find_floors(hardware: HardwareInfo, device: str, peak: Peak | None, asked: float | None) -> Floors:
    if peak is None:
        return Floors(None, why_none="this machine's peak is unknown (--mlx-peak-bandwidth sets it)")
    if asked == 0:
        return Floors(peak, why_none="--mlx-min-efficiency is 0")
    if device == "gpu" and hardware.virtual is False:
        best = asked or BEST_FLOOR
        return Floors(peak, best, min(KERNEL_FLOOR, best * KERNEL_FLOOR / BEST_FLOOR))
    if asked:
        return Floors(peak, asked)
    what = (
        "a CPU"
        if device == "cpu"
        else "a virtual machine"
        if hardware.virtual
        else "possibly a virtual machine"
    )
    return Floors(peak, why_none=f"this is {what} (--mlx-min-efficiency sets one)")


def describe_bandwidth(floors: Floors, best: tuple[str, float] | None, passed: bool | None) -> str:
    """Return one sentence for the reports. `passed` is None if the floor's test did not run."""
    peak = floors.peak
    found = f"best bandwidth {significant(best[1])} GB/s ({best[0]})" if best else "bandwidth"
    if best and peak:
        found += f", {percent(best[1] / peak.gbs)} of {describe_peak(peak.gbs, peak.source)}"
    if peak and peak.floor_gbs != peak.gbs:
        found += f"; the bin is uncertain, so floors use {peak.floor_gbs:g} GB/s"
    if floors.best is None or passed is None:
        return f"{found}. No minimum is enforced: {floors.why_none or 'test_best_bandwidth did not run'}"
    return f"{found}: {'passes' if passed else 'FAILS'} the floor of {percent(floors.best)}"
