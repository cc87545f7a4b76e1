"""With an 8-bit KV cache, tokens and scores are those of mlx-lm's QuantizedKVCache."""

from functools import cache

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

from benchmarks.harness.models import LLAMA_1B, build
from benchmarks.harness.scheduler import Request, Scheduler
from tests.runtime import families
from tests.runtime.families import CONFIGS, prompt
from tests.runtime.test_drafting import Informed
from vllm_mlx.runtime.cache import Positions
from vllm_mlx.runtime.layers import LayerShape
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.loading import UnsupportedModelError
from vllm_mlx.runtime.model import prepare
from vllm_mlx.runtime.quantized_cache import QuantizedShape, quantize_layers
from vllm_mlx.runtime.thresholds import device

# Head sizes that groups of 32 or 64 divide.
WIDER = {
    "llama-fused-attention": {},
    "lfm2": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    "gemma3-window": {"head_dim": 32},
    "gpt-oss-sinks": {"head_dim": 32},
    "gemma2-one-mask": {"head_dim": 32},
    "gemma4-shared-kv": {"head_dim": 32, "global_head_dim": 64},
    "deepseek-latent": {"qk_rope_head_dim": 32, "kv_lora_rank": 64},
}


@cache
def module_of(family):
    return families.sensitive(CONFIGS[family] | WIDER[family])


def rounding_cache(module, layers):
    """mlx-lm's plain caches, given keys and values rounded to 8 bits. It has no quantized window or sinks."""

    def round_for(cache, group_size):
        def update_and_fetch(*arrays):
            rounded = (mx.dequantize(*mx.quantize(array, group_size, 8), group_size, 8) for array in arrays)
            return type(cache).update_and_fetch(cache, *rounded)

        cache.update_and_fetch = update_and_fetch
        return cache

    caches = zip(make_prompt_cache(module), layers, strict=False)
    return [
        round_for(cache, layer.group_size) if isinstance(layer, QuantizedShape) else cache
        for cache, layer in caches
    ]


def quantized_cache(module, layers):
    if mx.cuda.is_available():
        return rounding_cache(module, layers)  # mlx-lm's quantized attention raises there
    caches = zip(make_prompt_cache(module), layers, strict=True)
    return [
        QuantizedKVCache(layer.group_size) if type(cache) is KVCache else cache for cache, layer in caches
    ]


def generate(module, tokens, count, cache):
    return [
        token for token, _ in generate_step(mx.array(tokens), module, max_tokens=count, prompt_cache=cache)
    ]


def expected_tokens(family, model, tokens, count):
    reference = quantized_cache if family in ("llama-fused-attention", "lfm2") else rounding_cache
    return generate(model.module, tokens, count, reference(model.module, model.layers))


@pytest.mark.parametrize("family", WIDER)
def test_tokens_with_prefix_hits_preemption_and_drafts(family):
    model = prepare(module_of(family), quantize_cache=True)
    prompts = [prompt(33), prompt(33) + prompt(2), *(prompt(14, seed) for seed in range(3))]
    expected = [expected_tokens(family, model, tokens, 20) for tokens in prompts]
    scheduler = Scheduler(model, 2048, block_size=16)
    scheduler.blocks.take(len(scheduler.blocks.free) - scheduler.layout.blocks_needed(60, 35) * 3 // 2)
    drafts = model.ragged and not model.recurrent
    if drafts:
        scheduler.runner.drafter = Informed(prompts, expected)
    assert scheduler.generate([Request(tokens, 20) for tokens in prompts]) == expected
    assert scheduler.hit_tokens > 0
    assert scheduler.preemptions > 0
    assert bool(scheduler.accepted) == drafts


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_16_bit_scales_survive_the_pool(dtype):
    """With no workspace, each step reads the pool. One short request rounds as mlx-lm does."""
    module = families.sensitive(CONFIGS["llama-fused-attention"])
    module.set_dtype(dtype)
    model = prepare(module, quantize_cache=True)
    expected = generate(module, prompt(12), 24, quantized_cache(module, model.layers))
    assert Scheduler(model, 256, 0).generate([Request(prompt(12), 24)]) == [expected]


def test_decoding_dequantizes_only_on_cuda_or_if_the_model_needs_it(each_device):
    def reads_codes(family):
        return prepare(module_of(family), quantize_cache=True).layers[-1].reads_codes

    assert [reads_codes(family) for family in list(WIDER)[:3]] == [each_device != "cuda"] * 3
    assert not reads_codes("gpt-oss-sinks")


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("head_size", [32, 64, 96])
@pytest.mark.parametrize("context", [1100, 8300])
def test_attention_over_a_long_context_equals_that_over_dequantized_keys(context, head_size, ragged):
    """Metal changes its quantized kernels at 1,024 keys and again above 8,192."""
    rows, heads, shared_heads = 2, 8, 2
    (layer,) = quantize_layers(
        [LayerShape(shared_heads, head_size, head_size, mx.float32)], device() != "cuda"
    )
    mx.random.seed(0)
    keys, values = mx.random.normal((2, rows, shared_heads, context, head_size))
    # Large queries attend to few keys, so that no error hides in an average.
    queries, scale = 3 * mx.random.normal((rows, heads, 1, head_size)), head_size**-0.5
    filled = layer.cache(layer.zeros(rows, context + 20), Positions(0, 0, context - 1, slice(0, 1), None))
    filled.update_and_fetch(keys[:, :, :-1], values[:, :, :-1])
    ends = [context, context - 50 * ragged]
    start = mx.array(ends) - 1 if ragged else context - 1
    cache = layer.cache(filled.arrays, Positions(start, start, 1, slice(0, context), None))
    new = [
        mx.stack([array[row, :, end - 1 : end] for row, end in enumerate(ends)]) for array in (keys, values)
    ]

    found = scaled_dot_product_attention(
        mx.array(queries), *cache.update_and_fetch(*new), cache, scale, cache.make_mask(1)
    )

    assert hasattr(cache, "bits") == (device() != "cuda")
    for row, end in enumerate(ends):
        row_keys, row_values = (
            mx.dequantize(*mx.quantize(array[row, :, :end], layer.group_size, 8), layer.group_size, 8)
            for array in (keys, values)
        )
        grouped = queries[row].reshape(shared_heads, -1, head_size)
        expected = mx.softmax(scale * grouped @ row_keys.swapaxes(1, 2), axis=-1) @ row_values
        assert mx.allclose(found[row].reshape(expected.shape), expected, atol=1e-4)


def test_a_token_takes_at_most_55_percent_of_the_pool():
    config = LLAMA_1B | {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 64, "intermediate_size": 8}
    module = build(config | {"vocab_size": 8}, mx.bfloat16)
    plain, quantized = (Layout(prepare(module, quantize_cache=choice).layers) for choice in (False, True))
    assert quantized.block_bytes / plain.block_bytes == 68 / 128 < 0.55


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIGS["llama"] | {"head_dim": 80}, "multiples of 32, and this model has keys of 80"),
        (CONFIGS["mamba2"], "no KV cache to quantize"),
        (
            CONFIGS["deepseek-sparse"] | {"qk_rope_head_dim": 32, "index_head_dim": 32},
            "deepseek_v32 models reach into their KV cache",
        ),
    ],
)
def test_models_that_cannot_have_one(config, message):
    with pytest.raises(UnsupportedModelError, match=message):
        prepare(build(config), quantize_cache=True)
