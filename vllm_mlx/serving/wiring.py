"""The switch for wired memory."""

import os

from vllm import envs

WIRE_MEMORY = "VLLM_MLX_WIRE_MEMORY"


def wires_memory() -> bool:
    """Whether macOS is to keep the worker's arrays in memory, never compressed or swapped out."""
    value = os.environ.get(WIRE_MEMORY, "").strip() or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{WIRE_MEMORY} must be 0 or 1, not {value!r}.")
    return value == "1"


def register() -> None:
    """vLLM warns of any variable that starts with VLLM_ and that it does not know, or refuses it."""
    envs.environment_variables[WIRE_MEMORY] = wires_memory
