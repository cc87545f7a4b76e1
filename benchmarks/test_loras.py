"""What LoRA adapters cost: the base model's requests, and their own against mlx-lm. All run interleaved."""

from functools import partial

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step

from benchmarks.harness.bench import SIZES, every_size
from benchmarks.harness.engine import engine, generate_afresh
from benchmarks.harness.loras import add_lora_layers, as_lora, save_lora
from benchmarks.harness.models import LLAMA_4M, build, random_tokens
from benchmarks.harness.scheduler import Request, Scheduler
from vllm_mlx.runtime.model import prepare

# Shorter than a block, so that no side hits a prefix.
PROMPT_TOKENS = 15
OUTPUT_TOKENS = 64


def generate(scheduler, prompt, loras):
    return scheduler.generate([Request(prompt, OUTPUT_TOKENS, lora=lora) for lora in loras])


class Adapted:
    """mlx-lm's model with an adapter, and the runtime with and without adapters in memory."""

    def __init__(self, config):
        self.prompt, self.stock = random_tokens(config, PROMPT_TOKENS), build(config, mx.bfloat16)
        weights = add_lora_layers(self.stock)
        self.plain, self.enabled = (Scheduler(prepare(build(config, mx.bfloat16)), 2048) for _ in range(2))
        self.loras = [as_lora(self.enabled.runner.model.module, weights, mx.bfloat16) for _ in range(2)]
        generate(self.enabled, self.prompt, self.loras)

    def ours(self, loras):
        return partial(generate, self.enabled, self.prompt, loras)


@pytest.fixture(scope="module")
def adapted(size):
    return Adapted(SIZES[size])


@pytest.fixture
def race(mlx_benchmark, note):
    def run(name, baseline, candidate, rows=1):
        # An adapter changes the tokens, and so does its type.
        mlx_benchmark.configure(tokens=rows * OUTPUT_TOKENS, output_tolerance=None)
        result = mlx_benchmark.compare(baseline, candidate)
        note(f"{result.speedup:.3f} times as fast as {name} ({result.low:.3f} to {result.high:.3f})")

    return run


@every_size
def test_unused_adapters(race, adapted):
    plain, enabled = partial(generate, adapted.plain, adapted.prompt, [None]), adapted.ours([None])
    assert plain() == enabled()
    race("without adapters", plain, enabled)


@every_size
def test_one_adapter(race, adapted):
    def theirs():
        steps = generate_step(mx.array(adapted.prompt), adapted.stock, max_tokens=OUTPUT_TOKENS)
        return [token for token, _ in steps]

    ours = adapted.ours(adapted.loras[:1])
    assert len(theirs()) == len(ours()[0]) == OUTPUT_TOKENS
    race("mlx-lm", theirs, ours)


@every_size
def test_two_adapters_and_the_base_in_one_batch(race, adapted):
    rows = [None, *adapted.loras] * 2
    plain, mixed = adapted.ours([None] * len(rows)), adapted.ours(rows)
    assert list(map(len, plain())) == list(map(len, mixed())) == [OUTPUT_TOKENS] * len(rows)
    race("a batch of the base alone", plain, mixed, len(rows))


def test_unused_adapters_in_the_engine(race, served, tmp_path):
    """Through the whole of vLLM, whose scheduler does more with --enable-lora."""
    from vllm.lora.request import LoRARequest

    _, plain = served
    options, prompts = plain.model_config, [random_tokens(LLAMA_4M, PROMPT_TOKENS)]
    same = {"dtype": options.dtype, "max_model_len": options.max_model_len, "kv_cache_memory_bytes": 2**27}
    with engine(options.model, enable_lora=True, **same) as enabled:
        folder = save_lora(tmp_path, add_lora_layers(build(LLAMA_4M)))
        enabled.generate("Hello", lora_request=LoRARequest("tuned", 1, str(folder)), use_tqdm=False)
        sides = [partial(generate_afresh, llm, prompts, OUTPUT_TOKENS) for llm in (plain, enabled)]
        assert sides[0]() == sides[1]()
        race("without --enable-lora", *sides)
