"""Rows with different adapters, and with none, each get what mlx-lm's own LoRA layers give."""

import gc
from functools import cache

import mlx.core as mx
import pytest

from benchmarks.harness.loras import add_lora_layers, as_lora
from benchmarks.harness.models import sensitive
from benchmarks.harness.scheduler import Request, Scheduler
from pytest_mlx import count_work
from tests.runtime import families
from tests.runtime.families import CONFIGS, prompt
from vllm_mlx.runtime.lora import find_targets, layer_name, with_loras
from vllm_mlx.runtime.model import prepare

COUNT = 6
# mlx_lm.lora adapts every linear layer by default. That must work for all but mixtures of experts.
KEYS = {
    **dict.fromkeys(["llama", "llama-4bit", "gemma3-window", "gemma4-shared-kv", "qwen3.5", "lfm2"]),
    "qwen3-next": ["self_attn.q_proj", "linear_attn.out_proj", "mlp.gate", "mlp.shared_expert.up_proj"],
}


@cache
def tuned(family, seed):
    module = sensitive(CONFIGS[family])
    return module, add_lora_layers(module, seed, keys=KEYS[family], rank=4 * seed)


@pytest.mark.parametrize(
    ("family", "limits"),
    [*((family, {}) for family in KEYS), ("llama", {"pool_tokens": 128, "workspace_tokens": 70})],
)
def test_a_mixed_batch(family, limits):
    """All rows have the same prompt, so a prefix hit across adapters would show."""
    model, tokens = prepare(families.module(family)), prompt(46)
    loras = [as_lora(model.module, tuned(family, seed)[1], mx.float32) for seed in (1, 2)]
    references = dict(zip(loras, (tuned(family, 1)[0], tuned(family, 2)[0]), strict=True))
    references[None] = model.module
    rows = [loras[0], None, loras[1], loras[0], None]
    scheduler = Scheduler(model, **{"pool_tokens": 2048, "block_size": 16} | limits)
    outputs = scheduler.generate([Request(tokens, COUNT, lora=lora) for lora in rows])
    assert outputs == [families.greedy(references[lora], tokens, COUNT) for lora in rows]
    assert len(set(map(tuple, outputs))) == 3


def test_adapters_on_different_layers_cost_a_batch_no_more_operations_than_one():
    base, tokens = sensitive(CONFIGS["llama"]), mx.array([prompt(5)] * 4)
    modules = [sensitive(CONFIGS["llama"]) for _ in range(3)]
    settings = [{}, {"keys": ["mlp.up_proj"], "rank": 2}, {"keys": ["self_attn.v_proj", "mlp.up_proj"]}]
    loras = [
        as_lora(base, add_lora_layers(module, seed, **settings[seed]), mx.float32)
        for seed, module in enumerate(modules)
    ]
    mixed, single = with_loras(base, [*loras, None]), with_loras(base, [loras[0], None, None, None])
    expected = mx.concatenate([module(tokens[:1]) for module in (*modules, base)])
    assert mx.allclose(mixed(tokens), expected, atol=1e-4)
    mx.eval(single(tokens))
    assert count_work(mixed, tokens).operations == count_work(single, tokens).operations


def test_the_groups_of_a_batch_share_one_copy_of_its_adapters():
    """Rows of Gemma 2 share a pass only if their lengths are equal."""
    config = CONFIGS["gemma2-one-mask"]
    model = prepare(sensitive(config))
    modules = [sensitive(config) for _ in range(2)]
    weights = [add_lora_layers(module, seed, rank=256) for seed, module in enumerate(modules)]
    loras = [as_lora(model.module, weight, mx.float32) for weight in weights]
    copy_bytes = sum(array.nbytes for weight in weights for array in weight.values())

    def held_while_decoding(adapters):
        scheduler = Scheduler(model, 2048)
        requests = [Request(prompt(size), COUNT, lora=lora) for size in range(3, 8) for lora in adapters]
        scheduler.submit(requests)
        while not requests[-1].output:
            scheduler.step()
        mx.synchronize()
        held = mx.get_active_memory()
        scheduler.generate([])
        return held, [request.output for request in requests]

    gc.collect()
    (plain, _), (adapted, outputs) = held_while_decoding([None, None]), held_while_decoding(loras)
    assert adapted - plain < 1.5 * copy_bytes
    assert outputs == [families.greedy(m, prompt(size), COUNT) for size in range(3, 8) for m in modules]


def test_a_layer_that_gets_its_rows_flattened():
    module = sensitive(CONFIGS["llama"])
    lora = as_lora(module, tuned("llama", 1)[1], mx.float32)
    layer = module.layers[0].mlp.up_proj
    x = mx.random.normal((3, 5, layer.weight.shape[1]))
    whole, flat = (with_loras(lambda x: layer(x), [None, lora, None])(rows) for rows in (x, x.flatten(0, 1)))
    assert mx.allclose(whole, flat.reshape(whole.shape), atol=1e-5)
    assert mx.allclose(whole[1], tuned("llama", 1)[0].layers[0].mlp.up_proj(x[1]), atol=1e-5)
    assert mx.array_equal(whole[::2], layer(x)[::2])


def test_no_layer_stays_changed_even_after_an_error():
    module = sensitive(CONFIGS["llama"])
    lora, classes = as_lora(module, tuned("llama", 1)[1], mx.float32), list(map(type, module.modules()))
    with pytest.raises(ValueError, match="not enough values"):
        with_loras(module, [lora])(mx.array([1]))
    assert list(map(type, module.modules())) == classes


def test_layers_have_one_name_in_every_library():
    targets = find_targets(families.module("qwen3.5"))
    for prefix in ("language_model.model", "base_model.model.model", "base_model.model.model.language_model"):
        assert layer_name(f"{prefix}.layers.0.mlp.up_proj") in targets
