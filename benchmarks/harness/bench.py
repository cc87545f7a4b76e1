"""A model and the runtime around it, shared by the benchmarks that use the same weights."""

from dataclasses import dataclass
from functools import lru_cache

import mlx.core as mx
import pytest

from benchmarks.harness.models import LFM2_1B, LLAMA_1B, LLAMA_TINY, QWEN3_5_1B, build, random_tokens
from benchmarks.harness.scheduler import Request, Scheduler
from vllm_mlx.runtime.model import prepare

SIZES = {"tiny": LLAMA_TINY, "1b": LLAMA_1B, "qwen3.5": QWEN3_5_1B, "lfm2": LFM2_1B}
POOL_TOKENS = 2**15
WORKSPACE_TOKENS = 32 * (4096 + 256)  # the largest batch stays dense

LARGE = [pytest.mark.requires_backend("gpu"), pytest.mark.requires_memory(16)]
every_size = pytest.mark.parametrize("size", ["tiny", pytest.param("1b", marks=LARGE)], scope="module")


@dataclass(frozen=True)
class Bench:
    config: dict
    scheduler: Scheduler

    @property
    def model(self):
        return self.scheduler.runner.model

    def tokens(self, length, seed=0):
        return random_tokens(self.config, length, seed)

    def generate(self, prompts, counts, cached=False):
        """Greedy outputs. Unless `cached`, nothing that earlier calls computed is hit."""
        if not cached:
            self.scheduler.blocks.forget()
        return self.scheduler.generate([Request(*job) for job in zip(prompts, counts, strict=True)])


@lru_cache(maxsize=1)
def bench_for(size, bits=16):
    config = SIZES[size]
    module = build(config, mx.bfloat16, bits=None if bits == 16 else bits)
    return Bench(config, Scheduler(prepare(module), POOL_TOKENS, WORKSPACE_TOKENS))
