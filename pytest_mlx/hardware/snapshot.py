"""The raw facts about a machine, and the machine file that holds them."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pytest_mlx.json_file import MIB, BadFileError, check_format, read_json_object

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

# The type of each fact that detection reads. Other keys in a section are kept as they are.
_SCHEMA: dict[str, Any] = {
    "system": str,
    "machine": str,
    "os_version": str,
    "gpu_core_count": int,
    "gpu_model": str,
    "sysctl": SYSCTL_TYPES,
    "power": {"source": str, "mode": int},
    "host": {"cpu_model": str, "cpus": int, "memory_bytes": int, "memory_limit_bytes": int, "virtual": bool},
    "mlx": {"version": str, "backend": ("metal", "cuda", "cpu"), "error": str, "gpu_error": str, "nax": bool},
    "gpu": {
        "device_name": str,
        "memory_size": int,
        "total_memory": int,
        "max_recommended_working_set_size": int,
        "max_buffer_length": int,
    },
    "nvml": {"bus_width_bits": int, "max_memory_clock_mhz": int},
}


@dataclass(frozen=True)
class Snapshot:
    """Whatever could be read. It holds no host name, serial number or UUID."""

    system: str | None = None
    machine: str | None = None
    os_version: str | None = None
    gpu_core_count: int | None = None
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
    try:
        facts = _checked(document, _SCHEMA, "")
    except ValueError as error:
        raise BadFileError(path, str(error)) from None
    return Snapshot(**{one.name: facts[one.name] for one in fields(Snapshot) if one.name in facts})


def _checked(value: Any, expected: Any, name: str) -> Any:
    if isinstance(expected, dict):
        if not isinstance(value, dict):
            raise ValueError(f'"{name}" must be an object, not {value!r:.40}')
        return {
            key: _checked(item, expected[key], key) if key in expected else item
            for key, item in value.items()
            if item is not None
        }
    if expected is int:
        return _whole_number(value, name)
    if isinstance(expected, tuple):
        if (word := str(value).strip().lower()) not in expected:
            raise ValueError(f'"{name}" must be one of {", ".join(expected)}, not {value!r:.40}')
        return word
    if not isinstance(value, expected):
        raise ValueError(
            f'"{name}" must be {"text" if expected is str else "true or false"}, not {value!r:.40}'
        )
    return value.strip() if isinstance(value, str) else value


def _whole_number(value: Any, name: str) -> int:
    # Figures pasted from sysctl's output come as text.
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
        value = int(value)
    if type(value) not in (int, float) or not 0 <= value < 2**64 or value != int(value):
        raise ValueError(f'"{name}" must be a whole number, not {value!r:.40}')
    return int(value)
