"""vLLM's memory options as a budget for the runtime."""

from dataclasses import astuple, replace
from typing import cast

import mlx.core as mx
from vllm.config import VllmConfig

from vllm_mlx.distributed import MLXCommunicator
from vllm_mlx.runtime import memory
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.memory import Budget, DeviceMemory, Needs
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.serving.images import encoder_bytes
from vllm_mlx.serving.loras import lora_bytes

# The memory is the user's desktop too. Unless asked for a share, the pool stops at so many sequences of so
# many tokens, or at one of the greatest length if that is more.
DEFAULT_SEQUENCES, DEFAULT_TOKENS = 32, 4096


def plan_budget(
    config: VllmConfig, model: ServedModel, layout: Layout, communicator: MLXCommunicator | None
) -> Budget:
    """The same on every rank: the workspace decides how rows are grouped, and ranks must group alike."""
    if communicator is None:
        return _own_budget(config, model, layout, memory.device_memory())
    communicator.barrier()  # what is free is known only once every rank holds its weights
    budget = _own_budget(config, model, layout, memory.device_memory(config.parallel_config.local_world_size))
    budgets = communicator.all_gather(mx.array([astuple(budget)], mx.int64), dim=0)
    return Budget(*(min(sizes) for sizes in zip(*cast(list[list[int]], budgets.tolist()), strict=True)))


def _own_budget(config: VllmConfig, model: ServedModel, layout: Layout, device: DeviceMemory) -> Budget:
    cache, scheduler, options = config.cache_config, config.scheduler_config, config.model_config
    block_bytes = layout.block_bytes

    def sequence_bytes(tokens: int) -> int:
        return layout.blocks_needed(tokens, config.max_in_flight_tokens) * block_bytes

    # With --max-model-len auto, vLLM shortens the longest sequence to what the pool holds.
    longest = 1 if options.original_max_model_len == -1 else options.max_model_len
    images = encoder_bytes(config, model)
    needs = Needs(
        weights=model.weight_bytes + lora_bytes(config, model.module),
        activations=images
        + memory.estimate_attention(model, scheduler.max_num_batched_tokens, options.max_model_len)
        + memory.estimate_activations(
            options.get_hidden_size() * options.dtype.itemsize,
            model.vocab_size,
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs,
        ),
        # One more block: the null block holds no tokens.
        longest_sequence=sequence_bytes(longest) + block_bytes,
        images=images,
    )
    if blocks := cache.num_gpu_blocks_override:
        return memory.around_pool(blocks * block_bytes, device, needs, "--num-gpu-blocks-override")
    if cache.kv_cache_memory_bytes:
        return memory.around_pool(cache.kv_cache_memory_bytes, device, needs, "--kv-cache-memory-bytes")
    budget = memory.from_utilization(cache.resolved_gpu_memory_utilization, device, needs)
    if cache.gpu_memory_utilization is not None:
        return budget
    enough = max(
        DEFAULT_SEQUENCES * sequence_bytes(DEFAULT_TOKENS),
        sequence_bytes(options.max_model_len) + block_bytes,
    )
    return replace(budget, pool=min(budget.pool, enough))
