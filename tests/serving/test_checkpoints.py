"""Checkpoints as other tools write them. transformers is the reference for those that it saved itself."""

import json

import mlx.core as mx
import pytest
import torch
from mlx_lm.utils import load_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness.engine import add_tokenizer
from benchmarks.harness.models import build, save
from tests.runtime import families
from tests.runtime.families import BASE, CONFIGS, prompt
from tests.serving.engines import engine, greedy, run, tokens_of
from vllm_mlx.runtime.loading import parameters

PROMPT = prompt(40)
SIZES = {
    key: value for key, value in BASE.items() if key not in ("model_type", "architectures", "rope_theta")
}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
WINDOWS |= {"tie_word_embeddings": True, "initializer_range": 0.05}
TWO_BASES = {
    "full_attention": {"rope_type": "default", "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
SAVED = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "gemma3_text": WINDOWS
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        }
    },
    "mistral": {"sliding_window": 24},
    "gemma2": WINDOWS,
    "olmo3": WINDOWS | {"rope_parameters": TWO_BASES},
    "gemma4_text": WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": families.VOCAB},
    "falcon_h1": families.MAMBA | {"mamba_d_ssm": 128, "mamba_chunk_size": 16, "key_multiplier": 0.39},
    "granitemoehybrid": families.MAMBA
    | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 0}
    | {"mamba_chunk_size": 16, "shared_intermediate_size": 128},
}


def torch_model(model_type, **fields):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | fields)).eval()


def assert_same_as(model, folder, **options):
    with engine(str(folder), **options) as llm:
        (result,) = run(llm, [PROMPT], greedy(6, logprobs=0))
    output = result.outputs[0]
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + list(output.token_ids)])).logits[0, len(PROMPT) - 1 : -1]
    scores, tokens = logits.log_softmax(-1).max(-1)
    assert list(output.token_ids) == tokens.tolist()
    assert output.cumulative_logprob == pytest.approx(scores.sum().item(), abs=0.02)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("model_type", SAVED)
def test_saved_by_transformers(tmp_path, model_type):
    model = torch_model(model_type, **SAVED[model_type])
    model.save_pretrained(tmp_path)
    assert_same_as(model, add_tokenizer(tmp_path))


def test_a_config_in_another_folder(tmp_path):
    model = torch_model("llama", **SAVED["llama"])
    model.save_pretrained(tmp_path / "weights")
    model.config.save_pretrained(tmp_path / "config")
    edit_config(tmp_path / "weights", rope_parameters=None, rope_scaling={"type": "linear", "factor": 9.0})
    assert_same_as(model, add_tokenizer(tmp_path / "weights"), hf_config_path=str(tmp_path / "config"))


@pytest.mark.parametrize(
    ("stored", "overrides"),
    [
        ({"rope_theta": 9.0}, {"rope_parameters": LLAMA3_ROPE}),
        (LLAMA3_ROPE | {"rope_theta": 9.0}, {"rope_theta": 500.0}),
        (
            {"rope_theta": 500.0},
            {"rope_scaling": {k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"}},
        ),
    ],
    ids=["parameters", "theta", "scaling"],
)
@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated:FutureWarning")
def test_overrides_of_rope(tmp_path, stored, overrides):
    model = torch_model("llama", **SAVED["llama"])
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, rope_parameters={"rope_type": "default"} | stored)
    assert_same_as(model, add_tokenizer(tmp_path), hf_overrides=overrides)


def test_nested_overrides(start):
    config, change = CONFIGS["qwen3.5"], {"rms_norm_eps": 0.5}
    expected = families.greedy(
        families.sensitive(config | {"text_config": config["text_config"] | change}), PROMPT, 8
    )
    assert expected != families.greedy(families.module("qwen3.5"), PROMPT, 8)
    assert tokens_of(run(start("qwen3.5", hf_overrides={"text_config": change}), [PROMPT], greedy(8))) == [
        expected
    ]


@pytest.mark.parametrize(("option", "expected"), [("auto", mx.float16), ("bfloat16", mx.bfloat16)])
def test_auto_keeps_the_type_of_the_weights_whatever_the_config_says(tmp_path, option, expected):
    folder = save(tmp_path, build(BASE, mx.float16), BASE | {"torch_dtype": "bfloat16"})
    with engine(str(add_tokenizer(folder)), dtype=option) as llm:
        (module,) = llm.collective_rpc("get_model")
    assert {weight.dtype for weight in parameters(module).values()} == {expected}


def as_official_gpt_oss(weights):
    """Experts in MXFP4 blocks, with the gate and up projections interleaved."""
    for layer in range(BASE["num_hidden_layers"]):
        stem = f"model.layers.{layer}.mlp.experts"
        for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            weight, bias = (
                mx.stack([weights.pop(f"{stem}.{part}_proj.{kind}") for part in parts], axis=2).flatten(1, 2)
                for kind in ("weight", "bias")
            )
            packed, scales = mx.quantize(weight, mode="mxfp4")
            weights[f"{stem}.{name}_proj_blocks"] = packed.view(mx.uint8).reshape(*scales.shape, 16)
            weights[f"{stem}.{name}_proj_scales"], weights[f"{stem}.{name}_proj_bias"] = scales, bias
    return {"quant_method": "mxfp4"}


def as_awq(weights):
    """Random 4-bit values in place of each projection."""
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        outputs, inputs = weights.pop(name).shape
        stem = name.removesuffix("weight")
        weights[f"{stem}qweight"] = mx.random.randint(-(2**31), 2**31 - 1, (inputs, outputs // 8))
        weights[f"{stem}scales"] = mx.full((inputs // 64, outputs), 0.05)
    return {"quant_method": "awq", "bits": 4, "group_size": 64}


@pytest.mark.parametrize(("family", "convert"), [("gpt-oss-sinks", as_official_gpt_oss), ("llama", as_awq)])
def test_quantized_by_other_tools(tmp_path, family, convert):
    weights = parameters(families.module(family))
    (tmp_path / "config.json").write_text(
        json.dumps(CONFIGS[family] | {"quantization_config": convert(weights)})
    )
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    with engine(str(add_tokenizer(tmp_path))) as llm:
        found = tokens_of(run(llm, [PROMPT], greedy(8)))
    assert found == [families.greedy(load_model(tmp_path)[0], PROMPT, 8)]


def test_a_packing_that_mlx_lm_cannot_read_is_an_error(tmp_path):
    """GPTQ packs along the inputs, and mlx-lm unpacks along the outputs."""
    weights = parameters(families.module("llama"))
    quantization = as_awq(weights) | {"quant_method": "gptq"}
    for name in [name for name in weights if name.endswith("qweight")]:
        weights[name] = weights[name].reshape(weights[name].shape[0] // 8, -1)
    (tmp_path / "config.json").write_text(json.dumps(BASE | {"quantization_config": quantization}))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    with pytest.raises(ValueError, match="mlx-lm cannot load"), engine(str(add_tokenizer(tmp_path))):
        pass
