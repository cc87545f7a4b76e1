"""Adapters with random weights, in mlx-lm's own layers and files."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from vllm_mlx.runtime.lora import Lora, Update, find_targets, layer_name

# mlx_lm.lora's defaults: every linear layer of the last 16 blocks.
BLOCKS = 16
SETTINGS = {"rank": 8, "scale": 20.0, "dropout": 0.0}


def add_lora_layers(module, seed=0, **settings):
    """Change the module as mlx_lm.lora does, and return the weights that it would save."""
    mx.random.seed(seed)
    module.freeze()
    linear_to_lora_layers(module, BLOCKS, SETTINGS | settings)
    weights = {
        name: 0.02 * mx.random.normal(weight.shape) if name.endswith("lora_b") else weight
        for name, weight in tree_flatten(module.trainable_parameters())
    }
    module.load_weights(list(weights.items()), strict=False).eval()
    mx.eval(weights)
    return weights


def save_lora(folder, weights, **config):
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": "lora", "num_layers": BLOCKS, "lora_parameters": SETTINGS} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def as_lora(module, weights, dtype):
    """What a worker makes of the saved weights, for machines without vLLM."""
    targets, updates = find_targets(module), {}
    for path in {name.rpartition(".")[0] for name in weights}:
        matrices = weights[f"{path}.lora_a"], SETTINGS["scale"] * weights[f"{path}.lora_b"]
        update = Update(*(mx.contiguous(matrix.T.astype(dtype)) for matrix in matrices))
        mx.eval(update.down, update.up)
        updates[targets[layer_name(path)]] = update
    return Lora(updates, digest=str(id(updates)))
