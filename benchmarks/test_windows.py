"""The memory of a long context, when five layers in six have a sliding window."""

import mlx.core as mx
import pytest

from benchmarks.harness.bench import LARGE
from benchmarks.harness.models import GEMMA3_1B, build, random_tokens
from benchmarks.harness.scheduler import Request, Scheduler
from vllm_mlx.runtime.model import prepare

TINY = GEMMA3_1B | {"num_hidden_layers": 6, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 256}
TINY |= {"num_attention_heads": 1, "head_dim": 16, "sliding_window": 32}
DECODE_STEPS = 32


@pytest.mark.parametrize(
    ("config", "context", "step_tokens"),
    [pytest.param(TINY, 2**11, 2**7, id="tiny"), pytest.param(GEMMA3_1B, 2**15, 2**11, id="1b", marks=LARGE)],
)
def test_long_context(mlx_benchmark, note, config, context, step_tokens):
    model = prepare(build(config, mx.bfloat16))
    scheduler = Scheduler(model, 2 * context, step_tokens=step_tokens)
    prompt = random_tokens(config, context)
    mx.synchronize()
    idle = mx.get_active_memory()

    def begin():
        scheduler.abort()
        request = Request(prompt, 10 * DECODE_STEPS)
        scheduler.submit([request])
        while not request.output:
            scheduler.step()

    mlx_benchmark.configure(setup=begin, tokens=DECODE_STEPS)
    assert mlx_benchmark(lambda: all(scheduler.step() for _ in range(DECODE_STEPS)))

    begin()
    mx.synchronize()
    layout = scheduler.layout
    sizes = {
        "blocks held": scheduler.blocks.held * layout.block_bytes,
        "decoding rows": mx.get_active_memory() - idle,
        # vLLM has two steps in flight.
        "smallest pool": layout.blocks_needed(context, 2 * step_tokens) * layout.block_bytes,
    }
    whole = context * model.kv_bytes_per_token
    shares = ", ".join(f"{name} {size / whole:.3f}" for name, size in sizes.items())
    note(f"as shares of the {whole / 1e6:.4g} MB that every layer's whole context takes: {shares}")
