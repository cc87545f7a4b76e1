"""The raw facts about a machine, and the machine file that holds them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from pytest_mlx.files import MIB, BadFileError, check_format, decode, read_json_object

FORMAT = 1
MAX_FILE_BYTES = MIB
CPU_TIERS = range(4)

SYSCTL_TYPES: dict[str, type] = {
    "machdep.cpu.brand_string": str,
    "hw.model": str,
    "hw.memsize": int,
    "hw.ncpu": int,
    "hw.physicalcpu": int,
    "kern.hv_vmm_present": int,
    "sysctl.proc_translated": int,
    "iogpu.wired_limit_mb": int,
    **{f"hw.perflevel{level}.name": str for level in CPU_TIERS},
    **{f"hw.perflevel{level}.physicalcpu": int for level in CPU_TIERS},
}

_Count = Annotated[int, msgspec.Meta(ge=0)]
# The type of each fact that detection reads. Other keys in a section are kept as they are.
_SECTIONS: dict[str, dict[str, Any]] = {
    "sysctl": {name: _Count if kind is int else kind for name, kind in SYSCTL_TYPES.items()},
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
        known = {name: value for name, value in asdict(self).items() if value not in (None, {})}
        return json.dumps({"format": FORMAT, **known}, indent=1)


def read_machine_file(path: Path) -> Snapshot:
    document = read_json_object(path, MAX_FILE_BYTES)
    check_format(path, document, "machine file", FORMAT)
    if "results" in document:
        raise BadFileError(path, "is a result file; `pytest-mlx hardware --raw` makes a machine file")
    # Not strict: figures pasted from sysctl's output come as text.
    snapshot = decode(path, _filled(document), Snapshot, strict=False)
    for name, types in _SECTIONS.items():
        section = getattr(snapshot, name)
        kind: Any = TypedDict(name, types, total=False)  # type: ignore[misc]
        section.update(decode(path, section, kind, strict=False))
    if "backend" in snapshot.mlx:
        snapshot.mlx["backend"] = snapshot.mlx["backend"].lower()
    return snapshot


def _filled(value: Any) -> Any:
    """Return it without nulls, and without spaces around text."""
    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items() if item is not None}
    return value.strip() if isinstance(value, str) else value
