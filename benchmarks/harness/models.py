"""Models with random weights, so that nothing is downloaded."""

import importlib
import json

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
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(module.parameters())))
    if "quantization" in config:
        config = config | {"quantization_config": config["quantization"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
