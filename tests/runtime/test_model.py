import mlx.core as mx
import pytest
from mlx_lm.models.cache import ConcatenateKVCache

from benchmarks.harness.models import build, save
from tests.runtime import families
from tests.runtime.families import BASE, CONFIGS
from vllm_mlx.runtime.layers import LayerShape, StateArray, StateShape
from vllm_mlx.runtime.loading import UnsupportedModelError, load_weights, parameters
from vllm_mlx.runtime.model import prepare


def checkpoint(folder, family):
    return save(folder, families.module(family), CONFIGS[family])


def test_shapes_come_from_the_model():
    model = prepare(families.module("gemma3-window"))
    assert model.layers == (
        LayerShape(2, 16, 16, mx.float32, window=families.WINDOW),
        LayerShape(2, 16, 16, mx.float32),
    )
    assert (model.vocab_size, model.kv_bytes_per_token) == (families.VOCAB, 2 * 2 * 32 * 4)
    assert prepare(families.module("deepseek-latent")).layers[0] == LayerShape(1, 32, 8, mx.float32)
    assert prepare(families.module("lfm2")).layers[0] == StateShape((StateArray((2, 64), mx.float32),))


def test_only_models_that_need_it_give_up_ragged_rows():
    assert [name for name in CONFIGS if not prepare(families.module(name)).ragged] == [
        "llama-dynamic-rope",
        "gemma2-one-mask",
        "llama4-chunks",
    ]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_weights_and_cache_take_the_chosen_type(tmp_path, dtype):
    model = prepare(load_weights(checkpoint(tmp_path, "llama-4bit"), dtype))
    assert {weight.dtype for weight in parameters(model.module).values()} == {dtype, mx.uint32}
    assert model.layers[0].dtype == dtype


def test_tensor_scales_stay_in_float32(tmp_path):
    config = CONFIGS["qwen3-experts"] | {"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}
    module = build(config)
    experts = module.layers[0].mlp.switch_mlp
    experts.up_proj = experts.up_proj.to_quantized(**config["quantization"])
    experts.up_proj.global_scale = mx.full(4, 1.001)
    loaded = load_weights(save(tmp_path, module, config), mx.bfloat16).layers[0].mlp.switch_mlp
    assert (loaded.up_proj.global_scale.dtype, loaded.down_proj.weight.dtype) == (mx.float32, mx.bfloat16)


def test_an_unquantized_checkpoint_is_quantized_on_request(tmp_path):
    module = load_weights(checkpoint(tmp_path, "llama"), mx.float32, bits=4)
    tokens = families.prompt(10)
    assert families.greedy(module, tokens, 8) == families.greedy(families.module("llama-4bit"), tokens, 8)


def test_a_checkpoint_of_another_width_is_refused(tmp_path):
    with pytest.raises(UnsupportedModelError, match="holds 4-bit weights, but --quantization asks for 8"):
        load_weights(checkpoint(tmp_path, "llama-4bit"), mx.float32, bits=8)


def test_an_unknown_family_is_named(tmp_path):
    save(tmp_path, families.module("llama"), BASE | {"model_type": "unheard_of"})
    with pytest.raises(UnsupportedModelError, match=r"mlx-lm cannot load .*unheard_of"):
        load_weights(tmp_path, mx.float32)


def test_a_cache_of_another_kind_is_refused():
    module = build(BASE)
    module.make_cache = lambda: [ConcatenateKVCache() for _ in module.layers]
    with pytest.raises(UnsupportedModelError, match=r"llama models keep .* own \(ConcatenateKVCache\)"):
        prepare(module)
