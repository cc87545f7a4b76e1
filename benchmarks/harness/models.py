"""Models with random weights, so that nothing is downloaded."""

import importlib
import json
import random

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path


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


def build(config, dtype=mx.float32, bits=None, edit=None):
    """The mlx-lm model for a config. The same config always gives the same weights.

    `edit(name, weight)` may replace each weight before it is quantized.
    """
    family = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    module = family.Model(family.ModelArgs.from_dict(config))
    if edit:
        module.update(tree_map_with_path(edit, module.parameters()))
    module.set_dtype(dtype)
    if bits:
        nn.quantize(module, group_size=64, bits=bits)
    module.eval()
    mx.eval(module.parameters())
    return module


def save(folder, module, config):
    """Write a checkpoint as mlx_lm.convert does."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = dict(tree_flatten(module.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
    if "quantization" in config:
        config = config | {"quantization_config": config["quantization"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_tokens(config, length, seed=0):
    """The shorter of two prompts with one seed is a prefix of the longer."""
    return random.Random(seed).choices(range(3, config["vocab_size"]), k=length)
