"""Judging the built-in bandwidth kernels against the peak."""

from dataclasses import dataclass

from pytest_mlx.bench.peak import Peak
from pytest_mlx.report.formatting import percent, significant
from pytest_mlx.results.records import IMPOSSIBLE_SHARE
from vllm_mlx.hardware import HardwareInfo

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
    what = "a CPU" if device == "cpu" else "a virtual machine" if hardware.virtual else "what may be a VM"
    return Floors(peak, why_none=f"{what} has no floor unless --mlx-min-efficiency sets one")


def impossible(name: str, gbs: float, peak: Peak | None) -> str | None:
    if peak is None or gbs <= IMPOSSIBLE_SHARE * peak.gbs:
        return None
    return (
        f"measuring error: {name} measured {significant(gbs)} GB/s, {percent(gbs / peak.gbs)} of "
        f"{_describe(peak, peak.gbs)}; expected at most {percent(IMPOSSIBLE_SHARE)}.\n"
        "Likely causes: the peak is too low for this machine; the arrays fit in a cache; work was skipped."
    )


def shortfall(name: str, gbs: float, floor: float | None, peak: Peak | None, known: list[str]) -> str | None:
    if peak is None or floor is None or gbs >= floor * peak.floor_gbs:
        return None
    causes = [
        *known,
        "other work is using the device or its memory",
        "heat",
        "the peak is too high for this machine",
    ]
    return (
        f"{name} measured {significant(gbs)} GB/s, {percent(gbs / peak.floor_gbs)} of "
        f"{_describe(peak, peak.floor_gbs)}; expected at least {significant(floor * peak.floor_gbs)} GB/s "
        f"({percent(floor)}).\nLikely causes: {'; '.join(causes)}."
    )


def judging(floors: Floors, best: tuple[str, float] | None, passed: bool | None) -> str:
    """One sentence for the reports. `passed` is None if the floor's test did not run."""
    peak = floors.peak
    found = f"best bandwidth {significant(best[1])} GB/s ({best[0]})" if best else "bandwidth"
    if best and peak:
        found += f", {percent(best[1] / peak.gbs)} of {_describe(peak, peak.gbs)}"
    if peak and peak.uncertain:
        found += f"; the bin is uncertain, so floors use {peak.floor_gbs:g} GB/s"
    if floors.best is None or passed is None:
        return f"{found}: measured, not judged, as {floors.why_none or 'test_best_bandwidth did not run'}"
    return f"{found}: {'passes' if passed else 'FAILS'} the floor of {percent(floors.best)}"


def _describe(peak: Peak, gbs: float) -> str:
    return f"the {gbs:g} GB/s peak (from {peak.source})"
