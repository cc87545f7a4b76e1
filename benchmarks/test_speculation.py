"""One request with n-gram drafts against the same without, interleaved."""

import pytest

from benchmarks.harness.bench import bench_for, every_size
from benchmarks.harness.scheduler import Request, Scheduler
from benchmarks.harness.scripted import TEXTS, answer, scripted
from vllm_mlx.runtime.drafting import NgramDrafter

pytestmark = every_size

PROMPT_TOKENS, OUTPUT_TOKENS = 257, 128


@pytest.mark.parametrize("text", TEXTS)
def test_speculation(mlx_benchmark, note, size, text):
    """After the first call, both sides find the prompt in their prefix cache."""
    bench = bench_for(size, 16)
    prompt = bench.tokens(PROMPT_TOKENS)
    output = answer(text, prompt, OUTPUT_TOKENS, bench.model.vocab_size)
    plain, drafting = (Scheduler(scripted(bench.model, prompt + output), 2048) for _ in range(2))
    drafting.runner.drafter = NgramDrafter(tokens=7, shortest=2, longest=4)

    def generate(scheduler):
        return scheduler.generate([Request(prompt, OUTPUT_TOKENS)])

    assert generate(plain) == generate(drafting) == [output]
    counts = f"{drafting.accepted} of {drafting.drafted} drafted tokens accepted"
    mlx_benchmark.configure(tokens=OUTPUT_TOKENS)
    result = mlx_benchmark.compare(lambda: generate(plain), lambda: generate(drafting))
    note(f"{result.speedup:.3f} times as fast ({result.low:.3f} to {result.high:.3f}); {counts}")
