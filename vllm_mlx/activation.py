"""The entry point that vLLM asks whether to run on MLX."""

import os
from importlib.metadata import entry_points

from pytest_mlx.hardware import detect_hardware, detect_host

NAME = "mlx"
PLATFORM = "vllm_mlx.vllm_platform.MLXPlatform"


def platform_class() -> str | None:
    """The platform's name if it should run. Never raises: vLLM would log that and carry on without us."""
    named = os.environ.get("VLLM_PLUGINS")
    if named is not None:
        return PLATFORM if NAME in named.split(",") else None
    if not detect_host().apple_silicon:
        return None
    # vLLM refuses to start with two active platforms, and whoever installed another one meant to use it.
    if any(entry.name != NAME for entry in entry_points(group="vllm.platform_plugins")):
        return None
    return PLATFORM if detect_hardware().backend is not None else None
