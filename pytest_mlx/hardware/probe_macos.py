"""Facts from macOS: sysctl, the IORegistry and pmset."""

import ctypes
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_mlx.hardware.snapshot import SYSCTL_TYPES, Snapshot

TOOL_TIMEOUT_SECONDS = 5.0
IOREG = ("/usr/sbin/ioreg", "-r", "-c", "AGXAccelerator", "-d", "1")
POWER_SOURCE = ("/usr/bin/pmset", "-g", "batt")
POWER_SETTINGS = ("/usr/bin/pmset", "-g")


def run_tool(command: tuple[str, ...]) -> str:
    """What a tool printed; nothing if it is missing, denied or stuck."""
    try:
        done = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, timeout=TOOL_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def read_sysctl(key: str, library: str | None = None) -> bytes | None:
    """One call a key, because the sysctl tool gives up at the first key that a sandbox denies."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    try:
        sysctlbyname = ctypes.CDLL(library).sysctlbyname
    except (OSError, AttributeError):
        return None
    failed = sysctlbyname(key.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return None if failed else value.raw[: size.value]


def probe(
    base: Snapshot,
    run: Callable[[tuple[str, ...]], str] = run_tool,
    sysctl: Callable[[str], bytes | None] = read_sysctl,
) -> Snapshot:
    registry = run(IOREG)
    cores = re.search(r'"gpu-core-count"\s*=\s*(\d+)', registry)
    model = re.search(r'"model"\s*=\s*<?"([^"]+)"', registry)
    return replace(
        base,
        os_version=platform.mac_ver()[0] or None,
        sysctl={key: _decode(raw, kind) for key, kind in SYSCTL_TYPES.items() if (raw := sysctl(key))},
        gpu_core_count=int(cores[1]) if cores else None,
        gpu_model=model[1] if model else None,
        power=_power(run(POWER_SOURCE), run(POWER_SETTINGS)),
    )


def _decode(raw: bytes, kind: type) -> str | int:
    return raw.rstrip(b"\0").decode(errors="replace") if kind is str else int.from_bytes(raw, sys.byteorder)


def _power(source_output: str, settings_output: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if source := re.search(r"drawing from '([^']+)'", source_output):
        facts["source"] = source[1]
    # Macs that have a high-power mode name the setting "powermode".
    if mode := re.search(r"^\s*(?:low)?powermode\s+(\d+)", settings_output, re.MULTILINE):
        facts["mode"] = int(mode[1])
    return facts
