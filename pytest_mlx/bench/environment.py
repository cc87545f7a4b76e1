"""The circumstances of a run: commit, versions and conditions."""

import hashlib
import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.gpu_load import gpu_load_percent
from pytest_mlx.results.records import METHOD, Run, now

_GIT_TIMEOUT_SECONDS = 10
_LIBRARIES = ("mlx-lm", "mlx-vlm", "pytest-mlx")
# The wheels that hold MLX's compiled library; a build from source has it in "mlx" itself.
_MLX_BUILDS = ("mlx-metal", "mlx-cuda-13", "mlx-cuda-12", "mlx-cuda", "mlx-cpu", "mlx")
_METAL_SETTINGS = ("METAL_DEVICE_WRAPPER_TYPE", "MTL_DEBUG_LAYER")
_SECRET_WORDS = {"TOKEN", "KEY", "SECRET", "PASSWORD"}  # result files are committed and shared


def start_run(hardware: HardwareInfo, folder: Path, environ: Mapping[str, str], timing: bool = False) -> Run:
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
        conditions=_conditions(hardware, environ, timing),
        method=METHOD,
    )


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
    versions = {
        "MLX": hardware.mlx_version,
        "MLX build": _mlx_build() if hardware.mlx_version else None,
        "Python": platform.python_version(),
        system: hardware.os_version,
        **{name: found.version for name in _LIBRARIES if (found := _distribution(name))},
    }
    return {name: version for name, version in versions.items() if version}


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _mlx_build() -> str | None:
    """Return the wheel's name and platform, and a digest that tells two builds of one version apart."""
    for name in _MLX_BUILDS:
        if found := _distribution(name):
            tags = [line for line in (found.read_text("WHEEL") or "").splitlines() if line.startswith("Tag:")]
            files = (found.read_text("RECORD") or "").splitlines()
            binaries = sorted(
                one for one in files if one.partition(",")[0].endswith((".so", ".dylib", ".metallib"))
            )
            digest = binaries and hashlib.sha256("".join(binaries).encode()).hexdigest()[:8]
            return " ".join(part for part in (name, tags and tags[0].rpartition("-")[2], digest) if part)
    return None


def _conditions(hardware: HardwareInfo, environ: Mapping[str, str], timing: bool) -> dict[str, str]:
    gpu_load = gpu_load_percent(hardware) if timing and not hardware.simulated else None
    settings = [
        name for name in environ if name.startswith("MLX_") and _SECRET_WORDS.isdisjoint(name.split("_"))
    ]
    conditions = {
        "load": f"{os.getloadavg()[0]:.2f}" if hasattr(os, "getloadavg") else None,
        "GPU load": None if gpu_load is None else f"{gpu_load}%",
        "power": hardware.power_source,
        "low power mode": "on" if hardware.low_power_mode else None,
        **{name: environ.get(name) for name in (*_METAL_SETTINGS, *sorted(settings))},
    }
    return {name: value for name, value in conditions.items() if value}
