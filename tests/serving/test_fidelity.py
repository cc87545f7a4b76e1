"""The tokens are transformers', or the checkpoint is refused. The whole sweep is in benchmarks/peers."""

import json
import random

import mlx.nn as nn
import pytest
from mlx_lm.utils import load_model
from vllm.transformers_utils.config import get_config

from benchmarks.harness import sweep
from benchmarks.harness.models import save
from benchmarks.harness.torch_models import build_in_transformers, save_as_published
from vllm_mlx.serving.model_config import translate

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

CORRECTED = """
phi3:rope:longrope-within phi3:rope:longrope-beyond phimoe:rope:longrope-within gpt_oss:rope:yarn-untruncated
qwen3_moe:rope:yarn qwen2_moe:rope:yarn llama:rope:yarn-attention-factor longcat_flash:rope:longrope-beyond
olmo3:rope:sliding_attention:theta glm:defaults minimax_m3_vl:defaults deepseek_v3:rope_interleave
mixtral:defaults starcoder2:defaults ministral3:defaults gemma2:defaults qwen2:use_sliding_window
mimo_v2_flash:defaults exaone4:layer_types ernie4_5_moe:defaults gpt2:defaults llama:hidden_act
falcon_h1:attention_in_multiplier falcon_h1:time_step_limit olmoe:clip_qkv qwen2_moe:norm_topk_prob
gemma3_text:final_logit_softcapping gemma3n:altup_coef_clip mamba2:n_groups granitemoehybrid:mamba_n_groups
minicpm3:dim_model_base deepseek_v3:num_experts_per_tok glm4_moe_lite:rms_norm_eps nemotron_h:defaults
"""
REFUSED = """
mixtral:hidden_act nemotron_h:mamba_hidden_act gpt_oss:swiglu_limit gpt2:scale_attn_weights
llama4:no_rope_layers cohere2:layer_types qwen3:attention_bias
"""
SAMPLED_FAMILIES, SAMPLED_FIELDS = 10, 3


def outcome_of(case):
    family, label = case.split(":", 1)
    return sweep.check(family, sweep.variants_of(family)[label])


@pytest.mark.parametrize("case", CORRECTED.split())
def test_what_mlx_lm_gets_wrong_is_corrected(case):
    outcome = outcome_of(case)
    assert outcome.verdict == "equal", outcome.detail


@pytest.mark.parametrize("case", REFUSED.split())
def test_a_refusal_names_the_field(case):
    outcome = outcome_of(case)
    assert outcome.verdict == "refused"
    assert case.partition(":")[2] in outcome.detail


@pytest.mark.parametrize("family", random.Random(0).sample(sweep.TEXT_FAMILIES, SAMPLED_FAMILIES))
def test_a_seeded_part_of_the_sweep(family):
    variants = sweep.variants_of(family)
    labels = random.Random(family).sample(sorted(variants), SAMPLED_FIELDS)
    outcomes = {label: sweep.check(family, variants[label]) for label in labels}
    assert {outcome.verdict for outcome in outcomes.values()} <= {"equal", "refused", "unchecked"}, outcomes


def convert(original, folder, bits=None):
    """Write a checkpoint as mlx_lm.convert does."""
    stated = json.loads((original / "config.json").read_text())
    config = translate(stated, get_config(original, trust_remote_code=False), {})
    module, _ = load_model(original, model_config=config)
    if bits:
        nn.quantize(module, group_size=32, bits=bits)
        stated["quantization"] = {"group_size": 32, "bits": bits}
    return save(folder, module, stated)


def test_a_scaling_needs_no_head_dim_in_the_config(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
    model = build_in_transformers("mixtral", **sizes, rope_parameters={"rope_type": "yarn", "factor": 4.0})
    save_as_published(model, tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["head_dim"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    outcome = sweep.compare(
        tmp_path, get_config(tmp_path, trust_remote_code=False), sweep.their_logprobs(model)
    )
    assert outcome.verdict == "equal", outcome.detail


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("falcon_h1", {"key_multiplier": 0.3, "attention_in_multiplier": 0.5, "ssm_in_multiplier": 0.7}),
        ("mistral", {"hidden_act": "relu", "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
@pytest.mark.parametrize(("bits", "tolerance"), [(None, sweep.TOLERANCE), (8, 0.25)])
def test_corrections_hold_for_a_checkpoint_that_mlx_lm_converted(tmp_path, family, changes, bits, tolerance):
    """Rounding to 8 bits moves a logprob by up to 0.15. An ignored field moves it by 1 or more."""
    model = build_in_transformers(family, **changes)
    save_as_published(model, tmp_path / "original")
    folder = convert(tmp_path / "original", tmp_path / "converted", bits)
    resolved = get_config(folder, trust_remote_code=False)
    outcome = sweep.compare(folder, resolved, sweep.their_logprobs(model), tolerance=tolerance)
    assert outcome.verdict == "equal", outcome.detail


def test_an_ernie_that_lost_its_routing_bias_is_refused(tmp_path):
    model = build_in_transformers("ernie4_5_moe")
    save_as_published(model, tmp_path / "original")
    folder = convert(tmp_path / "original", tmp_path / "converted")
    outcome = sweep.compare(folder, get_config(folder, trust_remote_code=False), sweep.their_logprobs(model))
    assert outcome.verdict == "refused"
    assert "--quantization" in outcome.detail


def test_a_known_family_that_brings_its_own_config_class(tmp_path, monkeypatch):
    """GLM rotates half of each head, which only transformers' own classes say."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model, folder = build_in_transformers("glm"), tmp_path / "model"
    model.config.auto_map = {"AutoConfig": "own.Config"}
    save_as_published(model, folder)
    (folder / "own.py").write_text(
        "from transformers import PreTrainedConfig\nclass Config(PreTrainedConfig):\n    model_type = 'glm'\n"
    )
    resolved = get_config(folder, trust_remote_code=True)
    assert type(resolved).__name__ == "Config"
    outcome = sweep.compare(folder, resolved, sweep.their_logprobs(model))
    assert outcome.verdict == "equal", outcome.detail


def test_dynamic_rope_limits_the_length(start):
    llm = start("llama-dynamic-rope", max_model_len=None)
    assert llm.llm_engine.model_config.max_model_len == 1024
    with pytest.raises(ValueError, match=r"--max-model-len can be 1024 at most .* dynamic rope_type"):
        start("llama-dynamic-rope", max_model_len=1025)
