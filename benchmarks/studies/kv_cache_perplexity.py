"""SmolLM2's perplexity on Python's language reference, with the plain KV cache and with the 8-bit one.

python -m benchmarks.studies.kv_cache_perplexity [--dtype float32] [--tokens 2048]
"""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx_lm

from benchmarks.harness.models import save_tiny_chat_model
from benchmarks.harness.scheduler import Request, Scheduler
from benchmarks.harness.scripts import parse, parser_for
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.sequence import SamplingOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(model, dtype, length, quantize_cache):
    """The perplexity, and the pool's bytes for a token."""
    module, tokenizer = mlx_lm.load(model)
    module.set_dtype(dtype)
    tokens = tokenizer.encode(" ".join((topics["execmodel"] + topics["objects"]).split()))[:length]
    scheduler = Scheduler(prepare(module, quantize_cache=quantize_cache), 2 * length)
    runner, scored = scheduler.runner, []
    sample = runner.sample

    def sample_and_keep_scores():
        step = sample()
        scored.extend(step.prompt_logprobs.values())
        return step

    runner.sample = sample_and_keep_scores
    scheduler.generate([Request(tokens, 1, SamplingOptions(prompt_logprobs=0))])
    (scores,) = scored
    assert len(scores.values) == length - 1
    return math.exp(-scores.values.mean().item()), scheduler.layout.block_bytes // scheduler.layout.block_size


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parse(parser, tokens=64)
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_chat_model(Path(folder)) if options.smallest else MODEL
        for name, quantize_cache in (("auto", False), ("mlx-8bit", True)):
            perplexity, size = measure(model, getattr(mx, options.dtype), options.tokens, quantize_cache)
            print(f"{name}: perplexity {perplexity:.3f}, {size:,} bytes a token", flush=True)


if __name__ == "__main__":
    main()
