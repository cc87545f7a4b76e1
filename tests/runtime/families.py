"""Tiny models of many families, and what mlx-lm itself generates with them."""

import random
from functools import cache

import mlx.core as mx
from mlx_lm.generate import generate_step

from benchmarks.harness.models import build, llama

VOCAB = 259
WINDOW = 24
BASE = llama(layers=2, hidden=64, intermediate=128, heads=4, kv_heads=2, vocab=VOCAB) | {
    "tie_word_embeddings": False,
    "max_position_embeddings": 1024,
    "head_dim": 16,
    "rope_theta": 10000.0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}


def _family(model_type, architecture, **fields):
    return BASE | {"model_type": model_type, "architectures": [architecture]} | fields


CONFIGS = {
    "llama": BASE,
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
        "gpt_oss", "GptOssForCausalLM", sliding_window=WINDOW, num_local_experts=4, num_experts_per_tok=2
    ),
    "deepseek-latent": _family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        num_key_value_heads=4,
        kv_lora_rank=32,
        q_lora_rank=32,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
}


def sensitive(config):
    """A model whose attention is sharp and loud. At the usual scale it would hardly notice a wrong cache."""

    def amplify(name, weight):
        return weight * 4 if "att" in name and weight.ndim == 2 else weight

    return build(config, bits=config.get("quantization", {}).get("bits"), edit=amplify)


@cache
def module(family):
    return sensitive(CONFIGS[family])


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB), k=length)


def greedy(model, tokens, count):
    return [token for token, _ in generate_step(mx.array(tokens), model, max_tokens=count)]


def logprobs(model, tokens):
    """Row i scores the token after position i, from one pass with no cache."""
    logits = model(mx.array([tokens]))[0]
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
