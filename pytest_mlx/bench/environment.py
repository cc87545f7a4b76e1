"""The circumstances of a run: commit, versions and conditions."""

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from pytest_mlx.results.records import Run
from vllm_mlx.hardware import HardwareInfo

_GIT_TIMEOUT_SECONDS = 10
# These change timings without changing the code.
_SETTINGS = ("METAL_DEVICE_WRAPPER_TYPE", "MTL_DEBUG_LAYER", "MLX_ENABLE_TF32", "MLX_DISABLE_COMPILE")


def start_run(hardware: HardwareInfo, folder: Path, environ: Mapping[str, str]) -> Run:
    commit = git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
    changes = git(folder, "status", "--porcelain", "--untracked-files=no") if commit else None
    return Run(
        hardware=hardware,
        time=now(),
        commit=commit or environ.get("GITHUB_SHA") or None,
        # CI checks out a detached head.
        branch=git(folder, "symbolic-ref", "--quiet", "--short", "HEAD")
        or environ.get("GITHUB_HEAD_REF")
        or environ.get("GITHUB_REF_NAME")
        or None,
        dirty=None if changes is None else bool(changes),
        versions=_versions(hardware),
        conditions=_conditions(hardware, environ),
    )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def git(folder: Path, *arguments: str) -> str | None:
    """None without git, or outside a repository."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_GIT_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()


def _versions(hardware: HardwareInfo) -> dict[str, str]:
    system = "macOS" if hardware.system == "Darwin" else hardware.system or "OS"
    versions = {"MLX": hardware.mlx_version, "Python": platform.python_version(), system: hardware.os_version}
    for distribution in importlib.metadata.distributions(name="pytest-mlx"):
        versions["pytest-mlx"] = distribution.version
    return {name: version for name, version in versions.items() if version}


def _conditions(hardware: HardwareInfo, environ: Mapping[str, str]) -> dict[str, str]:
    conditions = {
        "load": f"{os.getloadavg()[0]:.2f}" if hasattr(os, "getloadavg") else None,
        "power": hardware.power_source,
        "low power mode": "on" if hardware.low_power_mode else None,
        **{name: environ.get(name) for name in _SETTINGS},
    }
    return {name: value for name, value in conditions.items() if value}


def handicaps(conditions: Mapping[str, str]) -> list[str]:
    """The conditions that are known to slow a machine."""
    validation = any(conditions.get(name, "0") != "0" for name in _SETTINGS[:2])
    known = {
        "it runs on battery": conditions.get("power") == "battery",
        "low power mode is on": "low power mode" in conditions,
        "Metal's validation layer is on": validation,
    }
    return [text for text, holds in known.items() if holds]
