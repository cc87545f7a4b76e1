"""Requests through the whole of vLLM: scheduler, worker and detokenizer."""

import pytest

from benchmarks.harness.engine import generate_afresh
from benchmarks.harness.models import LLAMA_4M, random_tokens

OUTPUT_TOKENS = 32


@pytest.mark.parametrize("batch", [1, 8])
def test_engine(mlx_benchmark, served, batch):
    _, llm = served
    prompts = [random_tokens(LLAMA_4M, 16 + 2 * row, row) for row in range(batch)]
    mlx_benchmark.configure(tokens=batch * OUTPUT_TOKENS)
    outputs = mlx_benchmark(lambda: generate_afresh(llm, prompts, OUTPUT_TOKENS))
    assert [len(output) for output in outputs] == [OUTPUT_TOKENS] * batch
