"""The sampler alone, at the vocabulary size of Llama 3."""

import mlx.core as mx
import pytest

from benchmarks.harness.models import LLAMA_1B, random_tokens
from vllm_mlx.runtime.sampler import Sampler, SamplerSettings
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence

OPTIONS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k": {"temperature": 0.8, "top_k": 50},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.5},
    "logprobs": {"logprobs": 5},
}


@pytest.mark.parametrize("batch", [1, pytest.param(32, marks=pytest.mark.requires_backend("gpu"))])
@pytest.mark.parametrize("options", OPTIONS)
def test_sampler(mlx_benchmark, options, batch):
    vocab_size = LLAMA_1B["vocab_size"]
    prompt = random_tokens(LLAMA_1B, 256)
    rows = [
        Sequence(str(row), prompt, len(prompt), [], options=SamplingOptions(seed=row, **OPTIONS[options]))
        for row in range(batch)
    ]
    sampler = Sampler(rows, vocab_size, SamplerSettings())
    logits = (3 * mx.random.normal((batch, vocab_size), key=mx.random.key(0))).astype(mx.bfloat16)
    mlx_benchmark.configure(tokens=batch)
    tokens, _ = mlx_benchmark(lambda logits: sampler(logits, {}), logits)
    assert tokens.shape == (batch,)
    assert tokens.max() < vocab_size
