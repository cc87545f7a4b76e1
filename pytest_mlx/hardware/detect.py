"""From a Snapshot to HardwareInfo, without touching the machine."""

import re
from collections.abc import Callable

from pytest_mlx.hardware.chips import Bin, Chip, ChipTable, builtin_chips, parse_chip, top_bin
from pytest_mlx.hardware.info import GIB, UNKNOWN_CHIP, HardwareInfo
from pytest_mlx.hardware.snapshot import CPU_TIERS, Snapshot

_VIRTUAL_SUFFIX = re.compile(r"\(virtual\)\s*$", re.IGNORECASE)
_POWER_SOURCES = {"ac power": "ac", "battery power": "battery", "ups power": "ups"}
_LOW_POWER_MODE = 1  # pmset's other modes are automatic (0) and high power (2)
_FIRST_NAX_GENERATION = {"M": 5, "A": 19}
_FIRST_NAX_MACOS = (26, 2)


def detect(snapshot: Snapshot, chips: ChipTable | None = None) -> HardwareInfo:
    sysctl, gpu, host = snapshot.sysctl, snapshot.gpu, snapshot.host
    chip = _apple_chip(snapshot)
    virtual = _virtual(snapshot, chip)
    memory_gb = _gib(_memory_bytes(snapshot))
    cpu_tiers = _cpu_tiers(snapshot)
    cpu_cores = (
        sysctl.get("hw.physicalcpu") or sysctl.get("hw.ncpu") or sum(cpu_tiers.values()) or host.get("cpus")
    )
    gpu_cores = (snapshot.gpu_core_count or None) if chip else None

    bins = (builtin_chips() if chips is None else chips).get(chip.name, ()) if chip else ()
    # A guest's cores and memory are a share of the host's, and say nothing of its bin.
    bins = _fitting(bins, gpu_cores, *((None, None) if virtual else (cpu_cores, memory_gb)))
    if gpu_cores is None and len(bins) == 1:
        gpu_cores = bins[0].gpu_cores
    bandwidth = top_bin(bins).bandwidth_gbs if bins else _nvml_peak_gbs(snapshot)
    processor = sysctl.get("machdep.cpu.brand_string") or host.get("cpu_model")
    power_mode = snapshot.power.get("mode")

    return HardwareInfo(
        chip_name=chip.name if chip else UNKNOWN_CHIP,
        total_memory_gb=memory_gb,
        memory_bandwidth_gbs=bandwidth,
        gpu_cores=gpu_cores,
        device_name=gpu.get("device_name") or processor,
        backend=_backend(snapshot),
        virtual=virtual,
        min_bandwidth_gbs=min((one.bandwidth_gbs for one in bins), default=bandwidth),
        min_gpu_cores=gpu_cores or min((one.gpu_cores for one in bins if one.gpu_cores), default=None),
        system=snapshot.system,
        os_version=snapshot.os_version,
        model=sysctl.get("hw.model"),
        processor=processor,
        cpu_cores=cpu_cores,
        cpu_tiers=cpu_tiers,
        gpu_memory_gb=_gib(gpu.get("total_memory") or gpu.get("memory_size")),
        max_working_set_gb=_gib(gpu.get("max_recommended_working_set_size")),
        max_buffer_gb=_gib(gpu.get("max_buffer_length")),
        wired_limit_gb=_gib(sysctl.get("iogpu.wired_limit_mb", 0) * 2**20),  # 0 is the OS default
        rosetta=_rosetta(snapshot, chip),
        power_source=_POWER_SOURCES.get(snapshot.power.get("source", "").lower()),
        low_power_mode=None if power_mode is None else power_mode == _LOW_POWER_MODE,
        mlx_version=snapshot.mlx.get("version"),
        mlx_error=snapshot.mlx.get("error"),
        gpu_error=snapshot.mlx.get("gpu_error"),
        nax=_nax(snapshot, chip, virtual),
    )


def _is_macos(snapshot: Snapshot) -> bool:
    if snapshot.system is None:
        metal = "max_buffer_length" in snapshot.gpu
        return metal or "machdep.cpu.brand_string" in snapshot.sysctl
    return snapshot.system.lower() == "darwin"


def _apple_chip(snapshot: Snapshot) -> Chip | None:
    if not _is_macos(snapshot):
        return None
    # Rosetta may hide the brand string and a sandbox may deny it; the GPU bears the chip's name too.
    names = (
        snapshot.sysctl.get("machdep.cpu.brand_string"),
        snapshot.gpu.get("device_name"),
        snapshot.gpu_model,
    )
    chips = (parse_chip(_VIRTUAL_SUFFIX.sub("", name)) for name in names if name)
    return next(filter(None, chips), None)


def _virtual(snapshot: Snapshot, chip: Chip | None) -> bool | None:
    sysctl = snapshot.sysctl
    if (
        sysctl.get("kern.hv_vmm_present")
        or _VIRTUAL_SUFFIX.search(sysctl.get("machdep.cpu.brand_string", ""))
        or sysctl.get("hw.model", "").lower().startswith("virtualmac")
        or "paravirtual" in snapshot.gpu.get("device_name", "").lower()
    ):
        return True
    if chip or "kern.hv_vmm_present" in sysctl:
        return False
    return snapshot.host.get("virtual")


def _rosetta(snapshot: Snapshot, chip: Chip | None) -> bool:
    return bool(
        snapshot.sysctl.get("sysctl.proc_translated")
        or snapshot.sysctl.get("machdep.cpu.brand_string", "").startswith("VirtualApple")
        or (chip and (snapshot.machine or "").lower() == "x86_64")
    )


def _memory_bytes(snapshot: Snapshot) -> int | None:
    installed = snapshot.sysctl.get("hw.memsize") or snapshot.gpu.get("memory_size")
    sizes = (installed or snapshot.host.get("memory_bytes"), snapshot.host.get("memory_limit_bytes"))
    return min(filter(None, sizes), default=None)


def _cpu_tiers(snapshot: Snapshot) -> dict[str, int]:
    tiers: dict[str, int] = {}
    for level in CPU_TIERS:
        if cores := snapshot.sysctl.get(f"hw.perflevel{level}.physicalcpu"):
            name = snapshot.sysctl.get(f"hw.perflevel{level}.name") or f"level {level}"
            tiers[name] = tiers.get(name, 0) + cores
    return tiers


def _fitting(
    bins: tuple[Bin, ...], gpu_cores: int | None, cpu_cores: int | None, memory_gb: float | None
) -> tuple[Bin, ...]:
    if gpu_cores and not any(one.gpu_cores in (gpu_cores, None) for one in bins):
        return bins  # a bin that the table lacks: the weaker clues must not pick another
    clues: tuple[Callable[[Bin], bool], ...] = (
        lambda one: gpu_cores is not None and one.gpu_cores == gpu_cores,
        lambda one: cpu_cores is not None and one.cpu_cores in (cpu_cores, None),
        lambda one: memory_gb is not None and (not one.memory_gb or round(memory_gb) in one.memory_gb),
    )
    for fits in clues:
        bins = tuple(filter(fits, bins)) or bins
    return bins


def _backend(snapshot: Snapshot) -> str | None:
    if snapshot.mlx:
        return snapshot.mlx.get("backend")
    if snapshot.gpu and _is_macos(snapshot):
        return "metal"
    return (
        "cuda" if "total_memory" in snapshot.gpu or "NVIDIA" in snapshot.gpu.get("device_name", "") else None
    )


def _nax(snapshot: Snapshot, chip: Chip | None, virtual: bool | None) -> bool | None:
    """MLX's own answer. An older MLX or machine file has none: then the chip and macOS decide."""
    if "nax" in snapshot.mlx:
        return bool(snapshot.mlx["nax"])
    if _backend(snapshot) != "metal":
        return False
    if chip is None:
        return None
    macos = tuple(map(int, re.findall(r"\d{1,4}", snapshot.os_version or "")))
    if chip.generation < _FIRST_NAX_GENERATION[chip.family] or (macos and macos < _FIRST_NAX_MACOS):
        return False
    return None if virtual else True  # a guest's GPU need not pass the units on


def _nvml_peak_gbs(snapshot: Snapshot) -> float | None:
    bus_bytes = snapshot.nvml.get("bus_width_bits", 0) / 8
    transfers_per_second = 2 * snapshot.nvml.get("max_memory_clock_mhz", 0) * 1e6
    return round(bus_bytes * transfers_per_second / 1e9, 1) or None


def _gib(size_bytes: int | None) -> float | None:
    return size_bytes / GIB if size_bytes else None
