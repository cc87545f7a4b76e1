"""Requests with a thinking budget against the same without, interleaved."""

import pytest

from benchmarks.harness.bench import bench_for, every_size
from benchmarks.harness.scheduler import Request
from vllm_mlx.runtime.thinking import Markers, ThinkingBudget

pytestmark = every_size

START, END = 1, 2
MARKERS = Markers(start=(START,), end=(END,), forced_end=(END,))
# With its start marker a prompt is shorter than a block, so that no side hits a prefix.
PROMPT_TOKENS, OUTPUT_TOKENS = 8, 64


@pytest.mark.parametrize("batch", [1, 16])
def test_thinking_budget(mlx_benchmark, note, size, batch):
    """Each budget runs out in a step of its own, which then waits for the token before it."""
    bench = bench_for(size, 16)
    prompts = [[START, *bench.tokens(PROMPT_TOKENS, row)] for row in range(batch)]
    allowed = [OUTPUT_TOKENS // 2 + row for row in range(batch)]

    def free():
        return bench.scheduler.generate([Request(prompt, OUTPUT_TOKENS) for prompt in prompts])

    def limited():
        budgets = [ThinkingBudget(PROMPT_TOKENS + count, MARKERS) for count in allowed]
        pairs = zip(prompts, budgets, strict=True)
        return bench.scheduler.generate([Request(prompt, OUTPUT_TOKENS, thinking=b) for prompt, b in pairs])

    assert [output.index(END) for output in limited()] == allowed
    # A budget changes the tokens.
    mlx_benchmark.configure(tokens=batch * OUTPUT_TOKENS, output_tolerance=None)
    result = mlx_benchmark.compare(free, limited)
    note(f"{result.speedup:.3f} times as fast as without a budget ({result.low:.3f} to {result.high:.3f})")
