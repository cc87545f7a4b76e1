"""The circumstances of a run: commit, versions and conditions."""

import hashlib
import importlib.metadata
import inspect
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.gpu_load import gpu_load_percent
from pytest_mlx.judge.verdicts import VALUE_WITHHELD
from pytest_mlx.repository import Repository
from pytest_mlx.results.records import METHOD, Run, now

_MAX_ERROR_LENGTH = 300
_LEAST_SECRET_LENGTH = 12
_LIBRARIES = ("mlx-lm", "mlx-vlm", "pytest-mlx")
# The wheels that hold MLX's compiled library; a build from source has it in "mlx" itself.
_MLX_BUILDS = ("mlx-metal", "mlx-cuda-13", "mlx-cuda-12", "mlx-cuda", "mlx-cpu", "mlx")
_METAL_SETTINGS = ("METAL_DEVICE_WRAPPER_TYPE", "MTL_DEBUG_LAYER")
# Result files are committed and shared, so only these values are stored: the variables that MLX itself
# reads, less those that hold a path or an address. Projects keep keys in other MLX_ variables.
_MLX_SETTINGS = """
    BFS_MAX_WIDTH COMPILE_RECOMPUTE CONV_UNFOLD_TILE_ROWS CONV_WINOGRAD CONV_WINOGRAD_TILE_BATCH
    CONV_WINOGRAD_WORKING_SET CUDA_CONV_CACHE_SIZE CUDA_FFT_CACHE_SIZE CUDA_GRAPH_CACHE_SIZE
    CUDA_SDPA_BACKWARD_CACHE_SIZE CUDA_SDPA_CACHE_SIZE CUDA_USE_CUDNN_SDPA DISABLE_COMPILE
    ENABLE_CACHE_THRASHING_CHECK ENABLE_TF32 GATED_DELTA_CHUNK GATED_DELTA_CHUNK_VJP GATED_DELTA_CKPT
    GATED_DELTA_FALLBACK GATED_DELTA_VJP_FALLBACK JACCL_RING MAX_FUSE_DISTANCE MAX_MB_PER_BUFFER
    MAX_OPS_PER_BUFFER METAL_FAST_SYNCH METAL_GPU_ARCH METAL_RESIDENCY_REFRESH_INTERVAL_MS NCCL_TIMEOUT RANK
    RESIDENCY_DEBUG RESIDENCY_SET_MAX_PCT RING_VERBOSE SDPA_BLOCKS SDPA_D512_MIN_KL SDPA_PAD_HEAD_DIM
    SDPA_VJP_BK SDPA_VJP_BLOCK SDPA_VJP_BQ SDPA_VJP_FALLBACK USE_CUDA_GRAPHS WORLD_SIZE
"""
_STORED_VARIABLES = frozenset(f"MLX_{name}" for name in _MLX_SETTINGS.split())


def start_run(hardware: HardwareInfo, folder: Path, environ: Mapping[str, str], timing: bool = False) -> Run:
    git = Repository(folder).answer
    commit = git("rev-parse", "--verify", "--quiet", "HEAD")
    changes = git("status", "--porcelain", "--untracked-files=no") if commit else None
    return Run(
        hardware=hardware,
        time=now(),
        commit=commit or environ.get("GITHUB_SHA") or None,
        # CI checks out a detached head.
        branch=git("symbolic-ref", "--quiet", "--short", "HEAD")
        or environ.get("GITHUB_HEAD_REF")
        or environ.get("GITHUB_REF_NAME")
        or None,
        dirty=None if changes is None else bool(changes),
        versions=_versions(hardware),
        conditions=_conditions(hardware, environ, timing),
        method=METHOD,
    )


def mlx_settings(
    environ: Mapping[str, str], withhold: Callable[[str], str] = lambda _: VALUE_WITHHELD
) -> dict[str, str]:
    """Return the MLX_ variables. `withhold` gives what stands for a value that could be a secret."""
    return {
        name: value if name in _STORED_VARIABLES else withhold(value)
        for name, value in sorted(environ.items())
        if name.startswith("MLX_") and value
    }


def publishable(error: str, root: Path) -> str:
    """Return an error's first line for a shared file, in which CI masks no secret of the environment."""
    line = error.strip().partition("\n")[0].replace(f"{root}{os.sep}", "")
    for name, value in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
        if len(value) >= _LEAST_SECRET_LENGTH:
            line = line.replace(value, f"${name}")
    return re.sub(r"://\S+", "://...", line[:_MAX_ERROR_LENGTH])  # an address may hold a password or a token


def loaded_files() -> set[str]:
    # Plain attribute access would load a lazy module.
    return {str(inspect.getattr_static(module, "__file__", None)) for module in list(sys.modules.values())}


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
            tags = re.findall(r"(?m)^Tag:.*-(.*)", found.read_text("WHEEL") or "")
            binaries = sorted(re.findall(r".*\.(?:so|dylib|metallib),.*", found.read_text("RECORD") or ""))
            digests = [hashlib.sha256("".join(binaries).encode()).hexdigest()[:8]] if binaries else []
            return " ".join([name, *tags[:1], *digests])
    return None


def _conditions(hardware: HardwareInfo, environ: Mapping[str, str], timing: bool) -> dict[str, str]:
    gpu_load = gpu_load_percent(hardware) if timing and not hardware.simulated else None
    conditions = {
        "load": f"{os.getloadavg()[0]:.2f}" if hasattr(os, "getloadavg") else None,
        "GPU load": None if gpu_load is None else f"{gpu_load}%",
        "power": hardware.power_source,
        "low power mode": "on" if hardware.low_power_mode else None,
        **{name: environ.get(name) for name in _METAL_SETTINGS},
        **mlx_settings(environ),
    }
    return {name: value for name, value in conditions.items() if value}
