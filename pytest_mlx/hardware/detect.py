"""The raw facts about a machine, the file that holds them, and the HardwareInfo that follows from them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from pytest_mlx.files import MIB, BadFileError, check_format, decode, read_json_object
from pytest_mlx.hardware.chips import Bin, Chip, ChipTable, builtin_chips, parse_chip, top_bin
from pytest_mlx.hardware.info import GIB, UNKNOWN_CHIP, HardwareInfo

VIRTUAL_SUFFIX = re.compile(r"(?i)\(\s*virtual\s*\)\s*$")
_POWER_SOURCES = {"ac power": "ac", "battery power": "battery", "ups power": "ups"}
_LOW_POWER_MODE = 1  # pmset's other modes are automatic (0) and high power (2)
_FIRST_NAX_GENERATION = {"M": 5, "A": 19}
_FIRST_NAX_MACOS = (26, 2)
FORMAT = 1
CPU_TIERS = range(4)

_Count = Annotated[int, msgspec.Meta(ge=0)]
SYSCTL_TYPES: dict[str, object] = {
    "machdep.cpu.brand_string": str,
    "hw.model": str,
    "hw.memsize": _Count,
    "hw.ncpu": _Count,
    "hw.physicalcpu": _Count,
    "kern.hv_vmm_present": _Count,
    "sysctl.proc_translated": _Count,
    "iogpu.wired_limit_mb": _Count,
    **{f"hw.perflevel{level}.name": str for level in CPU_TIERS},
    **{f"hw.perflevel{level}.physicalcpu": _Count for level in CPU_TIERS},
}

# The type of each fact that detection reads. Other keys in a section are kept as they are.
_SECTIONS: dict[str, dict[str, Any]] = {
    "sysctl": SYSCTL_TYPES,
    "power": {"source": str, "mode": _Count},
    "host": {
        "cpu_model": str,
        "cpus": _Count,
        "memory_bytes": _Count,
        "memory_limit_bytes": _Count,
        "virtual": bool,
    },
    "mlx": {
        "version": str,
        "backend": Annotated[str, msgspec.Meta(pattern="(?i)^(metal|cuda|cpu)$")],
        "error": str,
        "gpu_error": str,
        "nax": bool,
    },
    "gpu": {
        "device_name": str,
        "memory_size": _Count,
        "total_memory": _Count,
        "max_recommended_working_set_size": _Count,
        "max_buffer_length": _Count,
    },
    "nvml": {"bus_width_bits": _Count, "max_memory_clock_mhz": _Count},
}


@dataclass(frozen=True)
class Snapshot:
    """Whatever could be read. It holds no host name, serial number or UUID."""

    system: str | None = None
    machine: str | None = None
    os_version: str | None = None
    gpu_core_count: _Count | None = None
    gpu_model: str | None = None
    sysctl: dict[str, Any] = field(default_factory=dict)
    power: dict[str, Any] = field(default_factory=dict)
    host: dict[str, Any] = field(default_factory=dict)
    mlx: dict[str, Any] = field(default_factory=dict)
    gpu: dict[str, Any] = field(default_factory=dict)
    nvml: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        known = {name: value for name, value in vars(self).items() if value not in (None, {})}
        return json.dumps({"format": FORMAT, **known}, indent=1)


def read_machine_file(path: Path) -> Snapshot:
    document = read_json_object(path, MIB)
    check_format(path, document, "machine file", FORMAT)
    if "results" in document:
        raise BadFileError(path, "is a result file; `pytest-mlx hardware --raw` makes a machine file")
    # Not strict: figures pasted from sysctl's output come as text.
    snapshot = decode(path, without_nulls(document), Snapshot, strict=False)
    for name, types in _SECTIONS.items():
        section = getattr(snapshot, name)
        kind: Any = TypedDict(name, types, total=False)  # type: ignore[misc]
        section.update(decode(path, section, kind, strict=False))
    if "backend" in snapshot.mlx:
        snapshot.mlx["backend"] = snapshot.mlx["backend"].lower()
    return snapshot


def without_nulls(value: Any) -> Any:
    """Return it without nulls, and without spaces around text."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value.strip() if isinstance(value, str) else value


def detect(snapshot: Snapshot, chips: ChipTable | None = None) -> HardwareInfo:
    """Return what the facts amount to, without touching the machine."""
    sysctl, gpu, host, mlx = snapshot.sysctl, snapshot.gpu, snapshot.host, snapshot.mlx
    brand = sysctl.get("machdep.cpu.brand_string", "")
    is_macos = bool(brand) or "max_buffer_length" in gpu
    if snapshot.system:
        is_macos = snapshot.system.lower() == "darwin"
    # Rosetta may hide the brand string and a sandbox may deny it; the GPU bears the chip's name too.
    names = filter(None, (brand, gpu.get("device_name"), snapshot.gpu_model))
    named = filter(None, (parse_chip(VIRTUAL_SUFFIX.sub("", name)) for name in names))
    chip = next(named, None) if is_macos else None

    virtual = host.get("virtual")
    if chip or "kern.hv_vmm_present" in sysctl:
        virtual = False
    if (
        sysctl.get("kern.hv_vmm_present")
        or VIRTUAL_SUFFIX.search(brand)
        or sysctl.get("hw.model", "").lower().startswith("virtualmac")
        or "paravirtual" in gpu.get("device_name", "").lower()
    ):
        virtual = True

    installed = sysctl.get("hw.memsize") or gpu.get("memory_size") or host.get("memory_bytes")
    memory_gb = _gib(min(filter(None, (installed, host.get("memory_limit_bytes"))), default=None))
    cpu_tiers = _cpu_tiers(sysctl)
    cpu_cores = (
        sysctl.get("hw.physicalcpu") or sysctl.get("hw.ncpu") or sum(cpu_tiers.values()) or host.get("cpus")
    )

    gpu_cores = None
    bins: list[Bin] = []
    if chip:
        gpu_cores = snapshot.gpu_core_count or None
        bins = list((chips or builtin_chips()).get(chip.name, ()))
    if virtual:  # a guest's cores and memory are a share of the host's, and say nothing of its bin
        bins = _fitting(bins, gpu_cores, None, None)
    else:
        bins = _fitting(bins, gpu_cores, cpu_cores, memory_gb)
    if gpu_cores is None and len(bins) == 1:
        gpu_cores = bins[0].gpu_cores
    bandwidth = top_bin(bins).bandwidth_gbs if bins else _nvml_peak_gbs(snapshot.nvml)

    backend = None
    if mlx:
        backend = mlx.get("backend")
    elif gpu and is_macos:
        backend = "metal"
    elif "total_memory" in gpu or "NVIDIA" in gpu.get("device_name", ""):
        backend = "cuda"
    processor = brand or host.get("cpu_model")
    power_mode = snapshot.power.get("mode")

    return HardwareInfo(
        chip_name=chip.name if chip else UNKNOWN_CHIP,
        total_memory_gb=memory_gb,
        memory_bandwidth_gbs=bandwidth,
        gpu_cores=gpu_cores,
        device_name=gpu.get("device_name") or processor,
        backend=backend,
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
        wired_limit_gb=_gib(sysctl.get("iogpu.wired_limit_mb", 0) * MIB),  # 0 is the OS default
        rosetta=bool(
            sysctl.get("sysctl.proc_translated")
            or brand.startswith("VirtualApple")
            or (chip and str(snapshot.machine).lower() == "x86_64")
        ),
        power_source=_POWER_SOURCES.get(snapshot.power.get("source", "").lower()),
        low_power_mode=None if power_mode is None else power_mode == _LOW_POWER_MODE,
        mlx_version=mlx.get("version"),
        mlx_error=mlx.get("error"),
        gpu_error=mlx.get("gpu_error"),
        # An older MLX, or a simulated one, does not say.
        nax=mlx.get("nax", backend == "metal" and has_nax(chip, snapshot.os_version, virtual)),
    )


def _cpu_tiers(sysctl: dict[str, Any]) -> dict[str, int]:
    tiers: dict[str, int] = {}
    for level in CPU_TIERS:
        cores = sysctl.get(f"hw.perflevel{level}.physicalcpu")
        if cores:
            name = sysctl.get(f"hw.perflevel{level}.name") or f"level {level}"
            tiers[name] = tiers.get(name, 0) + cores
    return tiers


def _fitting(
    bins: list[Bin], gpu_cores: int | None, cpu_cores: int | None, memory_gb: float | None
) -> list[Bin]:
    """Return the bins that the clues leave, the strongest clue first. One that fits no bin is ignored."""
    if gpu_cores:
        if not any(one.gpu_cores in (gpu_cores, None) for one in bins):
            return bins  # a bin that the table lacks: the weaker clues must not pick another
        bins = [one for one in bins if one.gpu_cores == gpu_cores] or bins
    if cpu_cores:
        bins = [one for one in bins if one.cpu_cores in (cpu_cores, None)] or bins
    if memory_gb:
        bins = [one for one in bins if not one.memory_gb or round(memory_gb) in one.memory_gb] or bins
    return bins


def has_nax(chip: Chip | None, os_version: str | None = None, virtual: bool | None = False) -> bool | None:
    if chip is None:
        return None
    macos = tuple(map(int, re.findall(r"\d{1,4}", os_version or "")))
    if chip.generation < _FIRST_NAX_GENERATION[chip.family] or (macos and macos < _FIRST_NAX_MACOS):
        return False
    return None if virtual else True  # a guest's GPU need not pass the units on


def _nvml_peak_gbs(nvml: dict[str, int]) -> float | None:
    bus_bytes = nvml.get("bus_width_bits", 0) / 8
    transfers_per_second = 2 * nvml.get("max_memory_clock_mhz", 0) * 1e6
    return round(bus_bytes * transfers_per_second / 1e9, 1) or None


def _gib(size_bytes: int | None) -> float | None:
    return size_bytes / GIB if size_bytes else None
