"""Decoding with an 8-bit KV cache against a 16-bit one, interleaved."""

from functools import partial

import pytest

from benchmarks.harness.bench import bench_for, every_size

pytestmark = every_size

CONTEXT_TOKENS, OUTPUT_TOKENS = 4096, 64


@pytest.mark.parametrize("batch", [1, 8])
def test_quantized_cache(mlx_benchmark, note, size, batch):
    """After the first call, both sides find the context in their prefix cache."""
    plain, quantized = bench_for(size, 16), bench_for(size, 16, quantize_cache=True)
    prompts = [plain.tokens(CONTEXT_TOKENS + 1 + row) for row in range(batch)]
    counts = [OUTPUT_TOKENS] * batch
    sides = [partial(bench.generate, prompts, counts, cached=True) for bench in (plain, quantized)]
    assert [list(map(len, side())) for side in sides] == [counts, counts]
    # Eight bits can change the tokens.
    mlx_benchmark.configure(tokens=sum(counts), output_tolerance=None)
    result = mlx_benchmark.compare(*sides)
    note(f"{result.speedup:.3f} times as fast as with 16 bits ({result.low:.3f} to {result.high:.3f})")
