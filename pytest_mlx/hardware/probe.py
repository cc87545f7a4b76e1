"""Gathering a Snapshot of this machine. Each probe fails on its own and needs neither root nor PATH."""

import contextlib
import functools
import platform
from dataclasses import replace

import psutil

from pytest_mlx.hardware import probe_linux, probe_macos, probe_mlx
from pytest_mlx.hardware.snapshot import Snapshot


@functools.cache
def probe_host() -> Snapshot:
    system = platform.system()
    base = Snapshot(system=system, machine=platform.machine())
    if system == "Darwin":
        return probe_macos.probe(base)
    host = probe_linux.host_facts() if system == "Linux" else {"cpus": psutil.cpu_count()}
    with contextlib.suppress(OSError, KeyError, psutil.Error):
        host["memory_bytes"] = psutil.virtual_memory().total
    known = {name: value for name, value in host.items() if value is not None}
    return replace(base, os_version=platform.release(), host=known)


@functools.cache
def probe() -> Snapshot:
    return probe_mlx.probe(probe_host())


def available_memory_bytes() -> int:
    """System memory that could be taken right now without swapping or passing a container's limit."""
    available = int(psutil.virtual_memory().available)
    headroom = probe_linux.container_headroom_bytes() if platform.system() == "Linux" else None
    return available if headroom is None else min(available, headroom)
