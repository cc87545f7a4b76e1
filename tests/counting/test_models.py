"""The FLOPs of real models, against the usual arithmetic. Large weights are never made."""

import importlib

import mlx.core as mx
import pytest
from mlx import nn, optimizers

from pytest_mlx.counting.count import count_work

cache = pytest.importorskip("mlx_lm.models.cache")
from benchmarks.harness.models import LLAMA_1B, llama  # noqa: E402

WIDE = llama(layers=2, hidden=2048, intermediate=8192, heads=16, kv_heads=4, vocab=32000)
MODELS = {
    "llama": LLAMA_1B,
    "qwen2-4bit": WIDE | {"model_type": "qwen2", "bits": 4},
    "qwen3-experts": WIDE
    | {"model_type": "qwen3_moe", "head_dim": 128, "rope_theta": 1e6, "mlp_only_layers": []}
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
    | {"decoder_sparse_step": 1, "norm_topk_prob": True},
}


def lazy_model(config):
    family = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = family.Model(family.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if "bits" in config:
        nn.quantize(model, bits=config["bits"])
    return model


def arithmetic(config, tokens, context):
    """Two FLOPs for each weight that a token meets, and four for each key's element."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    inner, router = config["intermediate_size"], config.get("num_experts", 0)
    if router:
        inner = config["num_experts_per_tok"] * config["moe_intermediate_size"]
    weights = hidden * (layers * (2 * hidden + 2 * kv + 3 * inner + router) + config["vocab_size"])
    return tokens * (2 * weights + 4 * layers * context * hidden)


def filled_cache(model, config, context):
    heads = config["num_key_value_heads"]
    shape = (1, heads, context, config["hidden_size"] // config["num_attention_heads"])
    layers = cache.make_prompt_cache(model)
    for layer in layers if context else ():
        layer.update_and_fetch(mx.zeros(shape, mx.bfloat16), mx.zeros(shape, mx.bfloat16))
    return layers


@pytest.mark.parametrize(("tokens", "cached"), [(512, 0), (1, 1000)], ids=["prefill", "decode"])
@pytest.mark.parametrize("name", MODELS)
def test_inference(name, tokens, cached, record_property):
    config = MODELS[name]
    model = lazy_model(config)
    layers = filled_cache(model, config, cached)
    work = count_work(model, mx.zeros((1, tokens), mx.int32), cache=layers)
    ratio = work.flops / arithmetic(config, tokens, cached + tokens)
    record_property("flops_over_arithmetic", ratio)
    assert (work.missing, work.waits, layers[0].offset) == ((), 0, cached + tokens)
    assert ratio == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_is_three_forward_passes(compiled, record_property):
    model, optimizer = lazy_model(WIDE), optimizers.AdamW(1e-4)
    optimizer.init(model.trainable_parameters())

    def step(tokens):
        loss, gradients = nn.value_and_grad(
            model, lambda: nn.losses.cross_entropy(model(tokens), tokens).mean()
        )()
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    work = count_work(mx.compile(step, state, state) if compiled else step, mx.zeros((2, 512), mx.int32))
    ratio = work.flops / (3 * arithmetic(WIDE, 1024, 512))
    record_property("flops_over_arithmetic", ratio)
    assert work.missing == ()
    assert ratio == pytest.approx(1, abs=0.03)
