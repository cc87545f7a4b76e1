"""Models with random weights, so that nothing is downloaded."""

import copy
import json
import random

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.utils import _get_classes

from benchmarks.harness.engine import add_tokenizer


def llama(layers, hidden, intermediate, heads, kv_heads, vocab):
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


LLAMA_1B = llama(layers=16, hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocab=128256)
LLAMA_4M = llama(layers=4, hidden=256, intermediate=768, heads=4, kv_heads=2, vocab=4096)
LLAMA_TINY = llama(layers=2, hidden=64, intermediate=192, heads=2, kv_heads=1, vocab=2048)
# The shapes of Qwen3.5 0.8B and LFM2 1.2B, and of Gemma 3 1B with two layers fewer.
QWEN3_5_1B = {
    "model_type": "qwen3_5",
    "vocab_size": 248320,
    "text_config": llama(layers=24, hidden=1024, intermediate=3584, heads=8, kv_heads=2, vocab=248320)
    | {"head_dim": 256, "linear_num_value_heads": 16, "linear_key_head_dim": 128},
}
LFM2_1B = llama(layers=16, hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocab=65536) | {
    **{"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14], "conv_bias": False, "conv_L_cache": 3},
    **{"block_dim": 2048, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0},
    **{"block_auto_adjust_ff_dim": False, "norm_eps": 1e-5},
}
GEMMA3_1B = llama(layers=24, hidden=1152, intermediate=6912, heads=4, kv_heads=1, vocab=262144) | {
    **{"model_type": "gemma3_text", "head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 6}
}


def build(config, dtype=mx.float32, bits=None, edit=None):
    """The mlx-lm model for a config. The same config always gives the same weights.

    `edit(name, weight)` may replace each weight before it is quantized.
    """
    model_class, args_class = _get_classes(config)
    mx.random.seed(0)
    module = model_class(args_class.from_dict(copy.deepcopy(config)))
    if edit:
        module.update(tree_map_with_path(edit, module.parameters()))
    module.set_dtype(dtype)
    if bits:
        nn.quantize(module, group_size=64, bits=bits)
    module.eval()
    mx.eval(module.parameters())
    return module


def sensitive(config):
    """A model that listens hard to its context. At the usual scale it would hardly notice a wrong cache."""

    def amplify(name, weight):
        if name.endswith("A_log"):
            return weight - 6  # a state that fades slowly
        mixes_tokens = any(part in name for part in ("att", "mixer", "mamba", "conv"))
        return weight * 4 if mixes_tokens and weight.ndim == 2 else weight

    return build(config, bits=config.get("quantization", {}).get("bits"), edit=amplify)


def save(folder, module, config):
    """Write a checkpoint as mlx_lm.convert does."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = dict(tree_flatten(module.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
    if "quantization" in config:
        config = config | {"quantization_config": config["quantization"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_tiny_chat_model(folder):
    """Write a checkpoint that stands in for a downloaded one, and return its path. It answers in letters."""
    config = LLAMA_TINY | {"vocab_size": 259, "eos_token_id": 2}
    module = build(config)
    # Other bytes alone are no text, so a server would hold them back.
    token = mx.arange(259)[:, None]
    module.model.embed_tokens.weight *= mx.where((token >= 67) & (token < 93), 1, 0.01)
    return str(add_tokenizer(save(folder, module, config)))


def random_tokens(config, length, seed=0):
    """The shorter of two prompts with one seed is a prefix of the longer."""
    return random.Random(seed).choices(range(3, config["vocab_size"]), k=length)
