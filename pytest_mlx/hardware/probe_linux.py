"""Facts from Linux: /proc, /sys and the control groups of a container."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

ROOT = Path("/")
_NO_LIMIT_BYTES = 2**60  # cgroup v1 writes "unlimited" as a huge number
_HYPERVISORS = re.compile(r"qemu|kvm|vmware|virtual|xen|parallels|google compute|openstack", re.IGNORECASE)


def host_facts(root: Path = ROOT) -> dict[str, Any]:
    cpuinfo = _cpuinfo(root)
    return {
        "cpu_model": cpuinfo.get("model name") or _arm_model(cpuinfo),
        "cpus": min([_schedulable_cpus(), *_cpu_quotas(root)]),
        "memory_limit_bytes": min((limit for limit, _ in _memory_limits(root)), default=None),
        "virtual": _virtual(root, cpuinfo),
    }


def container_headroom_bytes(root: Path = ROOT) -> int | None:
    return min((max(0, limit - _memory_in_use(group)) for limit, group in _memory_limits(root)), default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _cpuinfo(root: Path) -> dict[str, str]:
    pairs = (line.partition(":") for line in _read(root / "proc/cpuinfo").splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _arm_model(cpuinfo: dict[str, str]) -> str | None:
    if "CPU implementer" not in cpuinfo:
        return None
    return f"Arm implementer {cpuinfo['CPU implementer']} part {cpuinfo.get('CPU part')}"


def _virtual(root: Path, cpuinfo: dict[str, str]) -> bool | None:
    if "flags" in cpuinfo:
        return "hypervisor" in cpuinfo["flags"].split()
    # Arm has no such flag. Apple's hypervisor, under Docker on a Mac, hides the part number.
    docker_on_mac = (cpuinfo.get("CPU implementer"), cpuinfo.get("CPU part")) == ("0x61", "0x000")
    firmware = " ".join(_read(root / "sys/class/dmi/id" / name) for name in ("sys_vendor", "product_name"))
    return True if docker_on_mac or _HYPERVISORS.search(firmware) else None


def _schedulable_cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, any of which may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))


def _memory_limits(root: Path) -> Iterator[tuple[int, Path]]:
    for group in _groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < _NO_LIMIT_BYTES:
            yield int(limit), group


def _memory_in_use(group: Path) -> int:
    used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
    stats = dict(re.findall(r"^(\w+) (\d+)$", _read(group / "memory.stat"), re.MULTILINE))
    # The page cache counts as used, but the kernel gives it up on demand.
    cache = sum(
        int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file")
    )
    return max(0, int(used) - cache) if used.isdecimal() else 0


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _groups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal() and int(period):
            yield max(1, math.ceil(int(quota) / int(period)))
