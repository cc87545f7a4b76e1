"""Reading the facts of this machine. Each probe fails on its own, and needs neither root nor PATH."""

import contextlib
import ctypes
import functools
import json
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from pytest_mlx.hardware.detect import SYSCTL_TYPES, Snapshot, without_nulls

ROOT = Path("/")
MLX_TIMEOUT_SECONDS = 20.0
TOOL_TIMEOUT_SECONDS = 5.0
IOREG = "/usr/sbin/ioreg -r -c AGXAccelerator -d 1"
POWER_SOURCE = "/usr/bin/pmset -g batt"
POWER_SETTINGS = "/usr/bin/pmset -g"
_MARK = "pytest-mlx-facts:"
_NO_LIMIT_BYTES = 2**60  # cgroup v1 writes "unlimited" as a huge number
_HYPERVISORS = r"(?i)qemu|kvm|vmware|virtual|xen|parallels|google compute|openstack"
_run: Any = functools.partial(subprocess.run, capture_output=True, stdin=subprocess.DEVNULL)


@functools.cache
def probe() -> Snapshot:
    return probe_mlx(probe_host())


@functools.cache
def probe_host() -> Snapshot:
    system = platform.system()
    if system == "Darwin":
        return probe_macos()
    host = linux_facts() if system == "Linux" else {"cpus": psutil.cpu_count()}
    with contextlib.suppress(OSError, KeyError, psutil.Error):
        host["memory_bytes"] = psutil.virtual_memory().total
    return Snapshot(system, platform.machine(), platform.release(), host=without_nulls(host))


def available_memory_bytes() -> int:
    """Return the memory that could be taken right now without swapping or passing a container's limit."""
    headroom = [max(0, limit - _memory_in_use(group)) for limit, group in _memory_limits()]
    return min([psutil.virtual_memory().available, *headroom])


def probe_mlx(base: Snapshot) -> Snapshot:
    """Add what MLX says of its devices. A child process asks, because loading MLX can abort or hang."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe_mlx_child.py")), _MARK]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(entry) or "." for entry in sys.path)}
    try:
        done = _run(command, env=environment, timeout=MLX_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as stuck:
        output, failure = stuck.stdout or b"", f"MLX did not start within {MLX_TIMEOUT_SECONDS:g} s"
    except OSError as error:
        output, failure = b"", f"MLX could not be probed: {error}"
    else:
        ending = f"signal {-done.returncode}" if done.returncode < 0 else f"exit status {done.returncode}"
        output, failure = done.stdout, f"MLX crashed while loading ({ending})"
        errors = done.stderr.decode(errors="replace").strip().splitlines()
        if errors:
            failure += f": {errors[-1].strip()[:200]}"

    sections: dict[str, Any] = {"mlx": {"error": failure}}
    for facts in re.findall(f"{_MARK}(.*)", output.decode(errors="replace")):
        sections.update(json.loads(facts))
    if sections["mlx"].get("gpu_error") == "":
        sections["mlx"]["gpu_error"] = failure
    return replace(base, **sections)


def probe_macos() -> Snapshot:
    sysctl: dict[str, Any] = {}
    for key, kind in SYSCTL_TYPES.items():
        raw = read_sysctl(key)
        if raw and kind is str:
            sysctl[key] = raw.rstrip(b"\0").decode(errors="replace")
        elif raw:
            sysctl[key] = int.from_bytes(raw, sys.byteorder)
    registry = run_tool(IOREG)
    power = {
        "source": _find(r"drawing from '([^']+)'", run_tool(POWER_SOURCE)),
        # Macs that have a high-power mode name the setting "powermode".
        "mode": find_number(r"(?m)^\s*(?:low)?powermode\s+(\d+)", run_tool(POWER_SETTINGS)),
    }
    return Snapshot(
        "Darwin",
        platform.machine(),
        platform.mac_ver()[0] or None,
        gpu_core_count=find_number(r'"gpu-core-count"\s*=\s*(\d+)', registry),
        gpu_model=_find(r'"model"\s*=\s*<?"([^"]+)"', registry),
        sysctl=sysctl,
        power=without_nulls(power),
    )


def read_sysctl(key: str) -> bytes | None:
    """One call a key, because the sysctl tool gives up at the first key that a sandbox denies."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    if ctypes.CDLL(None).sysctlbyname(key.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        return None
    return value.raw[: size.value]


def run_tool(command: str) -> str:
    """Return what a tool printed; nothing if it is missing, denied or stuck."""
    try:
        return str(_run(command.split(), timeout=TOOL_TIMEOUT_SECONDS).stdout, errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None


def find_number(pattern: str, text: str) -> int | None:
    found = _find(pattern, text)
    return int(found) if found else None


def linux_facts() -> dict[str, Any]:
    """Return what /proc, /sys and a container's control groups say."""
    pairs = (line.partition(":") for line in _read("proc/cpuinfo").splitlines())
    cpuinfo = {key.strip(): value.strip() for key, _, value in pairs}
    model, implementer, part = map(cpuinfo.get, ("model name", "CPU implementer", "CPU part"))
    if implementer and not model:
        model = f"Arm implementer {implementer} part {part}"

    virtual = None
    firmware = _read("sys/class/dmi/id/sys_vendor") + _read("sys/class/dmi/id/product_name")
    if "flags" in cpuinfo:
        virtual = "hypervisor" in cpuinfo["flags"].split()
    # Arm has no such flag. Apple's hypervisor, under Docker on a Mac, hides the part number.
    elif (implementer, part) == ("0x61", "0x000") or re.search(_HYPERVISORS, firmware):
        virtual = True

    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            cpus = min(cpus, math.ceil(int(quota) / int(period)))

    limit = min((limit for limit, _ in _memory_limits()), default=None)
    return {"cpu_model": model, "cpus": cpus, "memory_limit_bytes": limit, "virtual": virtual}


def _read(path: str | Path) -> str:
    try:
        return (ROOT / path).read_text("utf-8", "replace").strip()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """Yield this process's control group and its ancestors, any of which may set the limit."""
    for controllers, group in re.findall(r":(.*?):/*(.*)", _read("proc/self/cgroup") or "0::/"):
        if not controllers or controller in controllers.split(","):
            mount = Path("sys/fs/cgroup", controller if controllers else "")
            for folder in (group, *Path(group).parents):
                yield mount / folder


def _memory_limits() -> Iterator[tuple[int, Path]]:
    for group in _groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < _NO_LIMIT_BYTES:
            yield int(limit), group


def _memory_in_use(group: Path) -> int:
    used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0
    # The page cache counts as used, but the kernel gives it up on demand. In v1, totals come last.
    cache = dict(
        re.findall(r"(?m)^(?:total_)?(active_file|inactive_file) (\d+)$", _read(group / "memory.stat"))
    )
    return max(0, int(used) - sum(map(int, cache.values())))
