"""Wired memory, which macOS neither compresses nor swaps out. It is opt-in: it is tied to kernel panics."""

import os

from vllm import envs

WIRE_MEMORY = "VLLM_MLX_WIRE_MEMORY"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
# Of the working set that macOS recommends. Below it, macOS has little reason to page the worker out.
_LARGE_SHARE = 0.5


def wires_memory() -> bool:
    value = os.environ.get(WIRE_MEMORY, "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"{WIRE_MEMORY} must be 0 or 1, not {value!r}.")
    return value in _ON


def advice(held_bytes: int, working_set_bytes: int | None) -> str | None:
    """What to tell the user of a worker that holds so much. Only Metal has a working set."""
    if wires_memory() or not working_set_bytes or held_bytes < _LARGE_SHARE * working_set_bytes:
        return None
    return (
        f"The weights and the KV cache take {held_bytes / working_set_bytes:.0%} of the GPU's memory, so "
        f"macOS may page them out and slow decoding. {WIRE_MEMORY}=1 prevents that, but wired memory has "
        "been tied to kernel panics under concurrent requests."
    )


def register() -> None:
    """vLLM warns of any variable that starts with VLLM_ and that it does not know, or refuses it."""
    envs.environment_variables[WIRE_MEMORY] = wires_memory
