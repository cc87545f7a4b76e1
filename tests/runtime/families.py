"""Tiny models of many families, and what mlx-lm itself generates with them."""

import random
from functools import cache

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from benchmarks.harness.models import llama, sensitive

VOCAB = 259
WINDOW = 24
# Metal's recurrent kernels spread a state over so many threads. A smaller state is silently left unwritten.
METAL_LANES = 32
BASE = llama(layers=2, hidden=64, intermediate=128, heads=4, kv_heads=2, vocab=VOCAB) | {
    "tie_word_embeddings": False,
    "max_position_embeddings": 1024,
    "head_dim": 16,
    "rope_theta": 10000.0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {
    "num_key_value_heads": 4,
    **{
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}
DELTA_NET = {
    **{"linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": METAL_LANES, "linear_value_head_dim": 8, "num_hidden_layers": 3},
    **{"full_attention_interval": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_conv": 4, "mamba_n_groups": 1}
MAMBA |= {"mamba_d_state": METAL_LANES}
SHARED_KV = {
    **{"num_hidden_layers": 5, "num_kv_shared_layers": 2, "sliding_window": WINDOW},
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "tie_word_embeddings": True},
}


def _wrapped(model_type, architecture, **fields):
    """The text half of a model that also takes images."""
    text = {key: value for key, value in BASE.items() if key != "architectures"}
    text |= {"model_type": f"{model_type}_text"} | fields
    return {"model_type": model_type, "architectures": [architecture], "text_config": text}


def _family(model_type, architecture, **fields):
    return BASE | {"model_type": model_type, "architectures": [architecture]} | fields


CONFIGS = {
    "llama": BASE,
    "llama-fused-attention": BASE | {"head_dim": 64},  # the least size that Metal has a kernel for
    "llama-4bit": BASE | {"quantization": {"bits": 4, "group_size": 64}},
    "qwen2-8bit": _family("qwen2", "Qwen2ForCausalLM", quantization={"bits": 8, "group_size": 64}),
    "llama-dynamic-rope": BASE | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "gemma3-window": _family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        sliding_window=WINDOW,
        sliding_window_pattern=2,
        query_pre_attn_scalar=16,
    ),
    "gemma2-one-mask": _family("gemma2", "Gemma2ForCausalLM", num_attention_heads=6, num_key_value_heads=3),
    "qwen3-experts": _family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        **EXPERTS,
        num_experts=4,
        decoder_sparse_step=1,
        mlp_only_layers=[],
        norm_topk_prob=True,
    ),
    "gpt2-learned-positions": {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{"n_ctx": 1024, "n_positions": 1024, "n_embd": 64, "n_head": 4, "n_layer": 2},
        **{"layer_norm_epsilon": 1e-5, "vocab_size": VOCAB},
    },
    "gpt-oss-sinks": _family(
        "gpt_oss",
        "GptOssForCausalLM",
        **{"sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
        rope_scaling={"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512},
    ),
    "deepseek-latent": _family("deepseek_v3", "DeepseekV3ForCausalLM", **LATENT),
    "deepseek-sparse": _family(
        "deepseek_v32", "DeepseekV32ForCausalLM", **LATENT, index_head_dim=16, index_n_heads=24, index_topk=20
    ),
    "gemma4-shared-kv": _family(
        "gemma4_text", "Gemma4ForCausalLM", **SHARED_KV, global_head_dim=32, use_double_wide_mlp=True
    ),
    "gemma3n-shared-kv": _wrapped(
        "gemma3n",
        "Gemma3nForConditionalGeneration",
        **SHARED_KV,
        **{"rope_local_base_freq": 1000.0, "final_logit_softcapping": 30.0, "laurel_rank": 4},
        **{
            "altup_num_inputs": 2,
            "altup_coef_clip": 120.0,
            "altup_correct_scale": True,
            "altup_active_idx": 0,
        },
        activation_sparsity_pattern=[0.0] * 5,
    ),
    "llama4-chunks": _wrapped(
        "llama4",
        "Llama4ForConditionalGeneration",
        **{"num_hidden_layers": 4, "attention_chunk_size": 32, "attention_bias": False, "use_qk_norm": True},
        **{"num_local_experts": 2, "num_experts_per_tok": 1, "interleave_moe_layer_step": 4},
        **{"intermediate_size_mlp": 64, "rope_scaling": None},
    ),
}
RECURRENT = {
    "qwen3.5": _wrapped(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        **DELTA_NET,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
    ),
    "qwen3-next": _family(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        **DELTA_NET,
        **EXPERTS,
        **{"num_experts": 4, "decoder_sparse_step": 3, "mlp_only_layers": []},
        **{"shared_expert_intermediate_size": 64, "partial_rotary_factor": 0.5},
    ),
    "lfm2": _family(
        "lfm2",
        "Lfm2ForCausalLM",
        **{
            "layer_types": ["conv", "full_attention"],
            "conv_bias": False,
            "conv_L_cache": 3,
            "norm_eps": 1e-5,
        },
        **{"block_dim": 64, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.0},
        **{"block_auto_adjust_ff_dim": False, "tie_word_embeddings": True},
    ),
    "nemotron-h": _family(
        "nemotron_h",
        "NemotronHForCausalLM",
        **{"hybrid_override_pattern": "M*M-", "num_hidden_layers": 4, "layer_norm_epsilon": 1e-5},
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "conv_kernel": 4, "n_groups": 2},
        ssm_state_size=METAL_LANES,
        **dict.fromkeys(
            ("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias", "use_conv_bias"), False
        ),
    ),
    "falcon-h1": _family("falcon_h1", "FalconH1ForCausalLM", **MAMBA, mamba_d_ssm=128),
    "granite-hybrid": _family(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        **MAMBA,
        **{"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 128},
        **dict.fromkeys(("attention_bias", "mamba_proj_bias", "mamba_conv_bias"), False),
        **dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier"), 1.0),
        attention_multiplier=0.25,
        position_embedding_type="rope",
    ),
    "mamba2": _family(
        "mamba2",
        "Mamba2ForCausalLM",
        **{"num_heads": 8, "conv_kernel": 4, "n_groups": 1, "layer_norm_epsilon": 1e-5},
        state_size=METAL_LANES,
        **{"use_bias": False, "use_conv_bias": False, "time_step_limit": [0.0, 100.0], "time_step_rank": 4},
    ),
}
CONFIGS |= RECURRENT
_GENERATED = {}


@cache
def module(family):
    return sensitive(CONFIGS[family])


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB), k=length)


def greedy(model, tokens, count):
    """Remembered, as many tests ask for the same. The model is kept too, so that its id stays its own."""
    key = id(model), tuple(tokens), count
    if key not in _GENERATED:
        # In 16 bits, mlx-lm's log-probabilities can round two different logits to a tie.
        widen = [lambda tokens, logits: logits.astype(mx.float32)]
        steps = generate_step(mx.array(tokens), model, max_tokens=count, logits_processors=widen)
        _GENERATED[key] = model, [token for token, _ in steps]
    return list(_GENERATED[key][1])


def likeliest(model, tokens, output):
    """The best token at each place of an output. It equals a greedy output, and takes only one pass."""
    logits = model(mx.array([tokens + output]), cache=make_prompt_cache(model))
    return logits[0, len(tokens) - 1 : -1].argmax(axis=1).tolist()


def logprobs(model, tokens):
    """Row i scores the token after position i, from one pass with no cache."""
    logits = model(mx.array([tokens]))[0]
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
