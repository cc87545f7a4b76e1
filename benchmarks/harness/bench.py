"""A model and the runtime around it, shared by the benchmarks that use the same weights."""

import random
from dataclasses import dataclass
from functools import cached_property, lru_cache

import mlx.core as mx
import pytest

from benchmarks.harness.models import LFM2_1B, LLAMA_1B, LLAMA_TINY, QWEN3_5_1B, build, random_tokens
from benchmarks.harness.scheduler import Request, Scheduler
from vllm_mlx.runtime.model import prepare

SIZES = {"tiny": LLAMA_TINY, "1b": LLAMA_1B, "qwen3.5": QWEN3_5_1B, "lfm2": LFM2_1B}
STEADY_STEPS = 3  # between two arrivals
POOL_TOKENS = 2**15
WORKSPACE_TOKENS = 32 * (4096 + 256)  # the largest batch stays dense

LARGE = [pytest.mark.requires_backend("gpu"), pytest.mark.requires_memory(16)]
every_size = pytest.mark.parametrize("size", ["tiny", pytest.param("1b", marks=LARGE)], scope="module")


@dataclass(frozen=True)
class Bench:
    config: dict
    bits: int | None
    scheduler: Scheduler

    @property
    def model(self):
        return self.scheduler.runner.model

    @cached_property
    def stock(self):
        """The same weights in a module that the runtime has not patched."""
        return build(self.config, mx.bfloat16, bits=self.bits)

    def tokens(self, length, seed=0):
        return random_tokens(self.config, length, seed)

    def generate(self, prompts, counts, cached=False, every=0):
        """Greedy outputs. Unless `cached`, nothing that earlier calls computed is hit.

        Requests arrive `every` so many steps.
        """
        if not cached:
            self.scheduler.blocks.forget()
        requests = [Request(*job) for job in zip(prompts, counts, strict=True)]
        for request in requests:
            self.scheduler.submit([request])
            for _ in range(every):
                self.scheduler.step()
        self.scheduler.generate([])
        return [request.output for request in requests]

    def mixed(self):
        """The prompts and output lengths of 32 requests."""
        lengths = random.Random(0)
        prompts = [self.tokens(lengths.randint(32, 512), row) for row in range(32)]
        return prompts, [lengths.randint(16, 128) for _ in prompts]


@lru_cache(maxsize=1)
def bench_for(size, bits=16, quantize_cache=False):
    config, bits = SIZES[size], None if bits == 16 else bits
    module = build(config, mx.bfloat16, bits=bits)
    heads = config.get("text_config", config)["num_attention_heads"]
    return Bench(
        config, bits, Scheduler(prepare(module, heads, quantize_cache), POOL_TOKENS, WORKSPACE_TOKENS)
    )
