"""How much memory there is for keys and values, and how it is divided."""

from dataclasses import dataclass

import mlx.core as mx

from pytest_mlx.hardware import available_memory_bytes, detect_host
from pytest_mlx.hardware.info import GIB
from vllm_mlx.runtime.layers import LayerShape
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.prefill import PASS_TOKENS, RESERVED_SCORE_BYTES, SCORED_PASS_TOKENS

# Of the memory for keys and values, what decoding rows may take to stay dense. The pool gets the rest.
WORKSPACE_SHARE = 1 / 4
# Arrays of the hidden size that a token has alive in a layer: a gated MLP alone holds three of four times it.
HIDDEN_COPIES = 32
# Float32 copies of the logits that sorting for top-p, or scoring a prompt, has alive.
LOGIT_COPIES = 4
# Copies of one layer's keys and values that a prefill has alive: as read from the pool, and as extended.
LAYER_COPIES = 2


@dataclass(frozen=True)
class DeviceMemory:
    total: int
    usable: int  # what MLX holds already, and what it could still get


@dataclass(frozen=True)
class Needs:
    weights: int
    activations: int
    longest_sequence: int  # the keys and values of one sequence of the greatest length allowed
    images: int = 0  # the part of the activations that is for encoding images and keeping their features


@dataclass(frozen=True)
class Budget:
    pool: int
    workspace: int
    spare_buffers: int  # freed memory that MLX may keep for reuse
    total: int  # all that the worker may take

    def set_limits(self) -> None:
        # Left alone, MLX keeps freed buffers of every size until it has all the memory of the machine.
        mx.set_cache_limit(self.spare_buffers)
        # It also allocates for many layers ahead of a GPU. Past this limit, it waits for the device instead.
        mx.set_memory_limit(self.total)


def device_memory(processes: int = 1) -> DeviceMemory:
    """One of so many processes' equal share. On Metal the total is the working set that macOS recommends."""
    mx.clear_cache()
    info = mx.device_info()
    held = mx.get_active_memory()
    if working_set := info.get("max_recommended_working_set_size"):
        # macOS counts as taken the file cache that just held the weights, and gives it up when asked.
        return DeviceMemory(int(working_set) // processes, int(working_set) // processes)
    free = int(info["free_memory"]) if "free_memory" in info else available_memory_bytes()
    total = info.get("total_memory")
    if total is None:
        total_gb = detect_host().total_memory_gb
        total = held * processes + free if total_gb is None else round(total_gb * GIB)
    return DeviceMemory(int(total) // processes, held + free // processes)


def estimate_activations(hidden_bytes: int, vocab_size: int, step_tokens: int, rows: int) -> int:
    """An estimate from shapes: running the largest pass to measure it would take minutes on a CPU."""
    logit_rows = max(rows, min(step_tokens, SCORED_PASS_TOKENS))
    return (
        min(step_tokens, PASS_TOKENS) * HIDDEN_COPIES * hidden_bytes
        + logit_rows * LOGIT_COPIES * vocab_size * 4
    )


def estimate_attention(model: ServedModel, step_tokens: int, context: int) -> int:
    """What one layer's attention holds in a prefill at this context, if the workspace lends it nothing."""
    scores = min(step_tokens, PASS_TOKENS, context) * context * model.score_bytes
    token_bytes = [layer.working_bytes_per_token for layer in model.layers if isinstance(layer, LayerShape)]
    return min(scores, RESERVED_SCORE_BYTES) + LAYER_COPIES * context * max(token_bytes, default=0)


def around_pool(pool_bytes: int, memory: DeviceMemory, needs: Needs, option: str) -> Budget:
    """The budget for a pool whose size the user set with `option`."""
    if pool_bytes < needs.longest_sequence:
        raise MemoryError(
            f"{option} gives {_gib(pool_bytes)}, and the longest sequence needs "
            f"{_gib(needs.longest_sequence)}. Raise it, or lower --max-model-len."
        )
    spare = memory.usable - needs.weights - needs.activations - pool_bytes
    if spare < 0:
        raise MemoryError(
            f"{option} asks for {_gib(pool_bytes)}, but after the weights and activations only "
            f"{_gib(max(pool_bytes + spare, 0))} is free. Lower it, or close other programs."
        )
    workspace = min(spare, int(pool_bytes * WORKSPACE_SHARE / (1 - WORKSPACE_SHARE)))
    return Budget(pool_bytes, workspace, needs.activations, memory.usable)


def from_utilization(utilization: float, memory: DeviceMemory, needs: Needs) -> Budget:
    """The budget within a share of the device, or a MemoryError that names what would help."""
    fixed = needs.weights + needs.activations
    allowed = int(utilization * memory.total)
    room = min(allowed, memory.usable) - fixed
    if room < needs.longest_sequence:
        raise MemoryError(_shortage(utilization, memory, needs, room))
    pool = max(int(room * (1 - WORKSPACE_SHARE)), needs.longest_sequence)
    return Budget(pool, room - pool, needs.activations, fixed + room)


def _shortage(utilization: float, memory: DeviceMemory, needs: Needs, room: int) -> str:
    needed = needs.weights + needs.activations + needs.longest_sequence
    facts = (
        f"Serving needs {_gib(needed)}: {_gib(needs.weights)} of weights, {_gib(needs.activations)} for "
        f"activations and {_gib(needs.longest_sequence)} of cache for the longest sequence."
    )
    if needs.images:
        facts += (
            f" Images take {_gib(needs.images)} of the activations: --mm-processor-kwargs sets their size."
        )
    if needed <= min(memory.usable, memory.total):
        limit = f"--gpu-memory-utilization {utilization:g} allows {_gib(utilization * memory.total)}"
        remedy = f"Raise it to {-(-100 * needed // memory.total) / 100:g} or more"
    elif needed <= memory.total:
        limit = f"Only {_gib(memory.usable)} of {_gib(memory.total)} is free"
        remedy = "Close other programs"
    else:
        limit = f"The device has {_gib(memory.total)}"
        remedy = "Choose a smaller or quantized model"
    return f"{facts} {limit}. {remedy}{', or lower --max-model-len' if room > 0 else ''}."


def _gib(size: float) -> str:
    return f"{size / GIB:.3g} GiB"
