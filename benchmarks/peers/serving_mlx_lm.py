"""The runtime and the whole engine against mlx-lm's own generation, interleaved, on the same weights.

python -m benchmarks.peers.serving_mlx_lm
"""

import copy
import random
from functools import partial
from itertools import islice

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from benchmarks.harness.bench import LARGE, STEADY_STEPS, bench_for
from benchmarks.harness.engine import generate_afresh
from benchmarks.harness.models import LLAMA_4M, random_tokens
from benchmarks.harness.scripts import run_benchmarks
from vllm_mlx.runtime.layout import round_up

DECODE_TOKENS = 128
HYBRIDS = ("lfm2", "qwen3.5")
LARGE_DECODES = [("1b", 256, None), ("1b", 4096, None), ("1b", 4096, 8)]
LARGE_DECODES += [(size, 256, None) for size in HYBRIDS]


def large(test):
    for mark in LARGE:
        test = mark(test)
    return test


def mlx_lm_outputs(module, prompts, counts, every=0):
    if len(prompts) == 1:
        return [[token for token, _ in generate_step(mx.array(prompts[0]), module, max_tokens=counts[0])]]
    generator = BatchGenerator(module)
    outputs = {}

    def step():
        responses = generator.next_generated()
        for response in responses:
            outputs[response.uid].append(response.token)
        return responses

    for prompt, count in zip(prompts, counts, strict=True):
        outputs |= {uid: [] for uid in generator.insert([prompt], [count])}
        for _ in range(every):
            step()
    while step():
        pass
    generator.close()
    return list(outputs.values())


def requests_for(bench, work):
    lengths = random.Random(0)
    if work in ("mixed", "steady"):
        return bench.mixed()
    if work == "shared-prefix":
        prefix = bench.tokens(2048, seed=-1)
        return [prefix + bench.tokens(lengths.randint(16, 64), row) for row in range(32)], [32] * 32
    return [bench.tokens(int(work))], [32]


def dequantizing_attention(queries, keys, values, scale, mask, **quantization):
    """For CUDA, where mlx-lm's quantized attention raises: MLX takes no sliced or broadcast codes there."""
    keys, values = (mx.dequantize(*parts, **quantization) for parts in (keys, values))
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)


@pytest.fixture
def race(mlx_benchmark, note):
    def run(theirs, ours, tokens):
        # In bfloat16, a random model's greedy tokens part at the first difference in rounding.
        mlx_benchmark.configure(tokens=tokens, output_tolerance=None)
        result = mlx_benchmark.compare(theirs, ours)
        note(f"{result.speedup:.3f} times mlx-lm ({result.low:.3f} to {result.high:.3f})")

    return run


@pytest.mark.parametrize(
    ("size", "context", "kv_bits"),
    [*(pytest.param(*case, marks=LARGE) for case in LARGE_DECODES), ("tiny", 4096, 8), ("tiny", 16, None)],
)
def test_decode_alone(race, monkeypatch, size, context, kv_bits):
    """Both sides have the context cached, and run one pass more than the tokens that they count."""
    bench = bench_for(size, 16, quantize_cache=True) if kv_bits else bench_for(size, 16)
    count = min(DECODE_TOKENS, context // 2)
    context = round_up(context, bench.scheduler.layout.block_size)
    module, prompt = bench.stock, bench.tokens(context + 1)
    cached = make_prompt_cache(module)
    module(mx.array([prompt[:-1]]), cache=cached)
    if kv_bits:
        cached = [layer.to_quantized(bench.model.layers[0].group_size, kv_bits) for layer in cached]
        if mx.cuda.is_available():
            name = "mlx_lm.models.base.quantized_scaled_dot_product_attention"
            monkeypatch.setattr(name, dequantizing_attention)
    mx.eval([layer.state for layer in cached])

    def theirs():
        # A recurrent state cannot be rewound.
        cache = copy.deepcopy(cached) if bench.model.recurrent else cached
        if not bench.model.recurrent:
            trim_prompt_cache(cache, cache[0].offset - context)
        steps = generate_step(
            mx.array(prompt[-1:]), module, max_tokens=-1, prompt_cache=cache, kv_bits=kv_bits
        )
        tokens = [token for token, _ in islice(steps, count)]
        steps.close()
        mx.eval([layer.state for layer in cache])
        return tokens

    def ours():
        return bench.generate([prompt], [count + 1], cached=True)[0][:-1]

    assert len(theirs()) == len(ours()) == count
    race(theirs, ours, count)


@large
@pytest.mark.parametrize(
    ("size", "work"),
    [("1b", "mixed"), ("1b", "steady"), ("1b", "shared-prefix"), *((size, "mixed") for size in HYBRIDS)],
)
def test_32_requests(race, size, work):
    """Both sides start with nothing cached."""
    bench = bench_for(size, 16)
    prompts, counts = requests_for(bench, work)
    every = STEADY_STEPS if work == "steady" else 0

    def theirs():
        return mlx_lm_outputs(bench.stock, prompts, counts, every)

    def ours():
        return bench.generate(prompts, counts, every=every)

    assert list(map(len, theirs())) == list(map(len, ours())) == counts
    race(theirs, ours, sum(counts))


@large
@pytest.mark.parametrize("work", ["256", "4096", "mixed", "shared-prefix"])
def test_peak_memory(note, work):
    """Weights, activations and dense rows: all but the pool, which is there before either side starts."""
    bench = bench_for("1b", 16)
    prompts, counts = requests_for(bench, work)

    def peak(generate):
        mx.synchronize()
        mx.clear_cache()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        assert list(map(len, generate(prompts, counts))) == counts
        mx.synchronize()
        return bench.model.weight_bytes + mx.get_peak_memory() - before

    theirs = peak(partial(mlx_lm_outputs, bench.stock))
    ours = peak(bench.generate)
    note(f"{ours / theirs:.3f} times mlx-lm ({ours / 1e9:.2f} and {theirs / 1e9:.2f} GB)")


@pytest.mark.parametrize("batch", [1, 8])
def test_whole_engine(race, served, batch):
    module, llm = served
    prompts = [random_tokens(LLAMA_4M, 16 + 2 * row, row) for row in range(batch)]
    count = 32

    def theirs():
        return mlx_lm_outputs(module, prompts, [count] * batch)

    def ours():
        return generate_afresh(llm, prompts, count)

    assert theirs() == ours()
    race(theirs, ours, batch * count)


if __name__ == "__main__":
    run_benchmarks(__file__, __doc__, smallest="test_decode_alone and tiny-16")
