"""RoPE with transformers' frequencies, in place of those that each of mlx-lm's families works out."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from mlx.nn.layers.positional_encoding import RoPE
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from vllm_mlx.runtime.rope import LongRope, TableRope
from vllm_mlx.serving.fidelity.lengths import switching_length
from vllm_mlx.serving.fidelity.reference import declared_fields, modeling_code

_SCALINGS = ("linear", "llama3", "yarn", "longrope")


def hide_scaling(fields: dict[str, Any], config: Any) -> None:
    """Tell mlx-lm that a scaling is linear, since some families refuse the others and its RoPE is replaced.

    The other keys stay: latent attention takes its scale from them.
    """
    parameters = fields.get("rope_parameters") or {}
    kind = parameters.get("rope_type")
    # mlx-vlm keeps its own M-RoPE, and Hunyuan has a dynamic scaling of its own.
    if kind not in (*_SCALINGS, "dynamic") or parameters.keys() & {"mrope_section", "alpha"}:
        return
    if _own_rotary(config):
        linear = {"type": "linear", "rope_type": "linear", "factor": float(parameters.get("factor") or 1)}
        fields["rope_parameters"] = fields["rope_scaling"] = parameters | linear


def replace_ropes(module: Any, config: Any, max_length: int) -> None:
    """Give each layer the RoPE that transformers uses."""
    if not getattr(config, "rope_parameters", None):
        return
    if vars(config).get("head_dim", 0) is None:  # transformers' scalings cannot take that
        config = copy.copy(config)
        config.head_dim = config.hidden_size // config.num_attention_heads
    own, switch = _own_rotary(config), switching_length(config, max_length)
    for index, layer in enumerate(module.layers):
        for parent in layer.modules():
            for name in parent.keys() & {"rope", "index_rope"}:
                stock = parent[name]
                rotary = own(config) if own else _usual_rotary(config, stock)
                # SmolLM3 has a stand-in where a layer takes no positions.
                if rotary is None or type(stock).__name__ == "NoPE":
                    continue
                traditional = _is_traditional(stock, config)
                short = _read(rotary, config, index, 1)
                if switch:
                    long = _read(rotary, config, index, max_length)
                    parent[name] = LongRope(
                        TableRope(*short, traditional), TableRope(*long, traditional), switch
                    )
                elif not _is_plain(stock, *short, traditional):
                    parent[name] = TableRope(*short, traditional)


def _is_plain(stock: Any, frequencies: list[float], magnitude: float, traditional: bool) -> bool:
    """Whether mlx-lm's RoPE is the usual one, and right. It then stays, and rounds as in mlx-lm."""
    if type(stock) is not RoPE or (stock.dims, stock.traditional) != (2 * len(frequencies), traditional):
        return False
    own = stock.scale * stock.base ** -(np.arange(0, stock.dims, 2) / stock.dims)
    return magnitude == 1 and bool(np.allclose(own, frequencies, rtol=1e-6, atol=0))


def _own_rotary(config: Any) -> Any:
    """The family's class in transformers, if it has one."""
    code = modeling_code(config)
    for name, found in vars(code).items() if code else ():
        if name.endswith("RotaryEmbedding") and "Vision" not in name:
            return found
    return None


def _usual_rotary(config: Any, stock: Any) -> Any:
    """For a family that transformers lacks: its formula for the scaling, over mlx-lm's channels."""
    if config.rope_parameters.get("rope_type") not in _SCALINGS:
        return None
    stated = {name: value for name, value in config.rope_parameters.items() if value is not None}
    usual = LlamaConfig(
        head_dim=getattr(stock, "dims", None) or stock.dim,
        max_position_embeddings=config.max_position_embeddings,
        rope_parameters=stated | {"partial_rotary_factor": 1.0},
    )
    return LlamaRotaryEmbedding(usual)


def _read(rotary: Any, config: Any, layer: int, length: int) -> tuple[list[float], float]:
    """The frequencies and the magnitude. LongRoPE chooses them by the length, so call it first."""
    options, buffer = {}, "inv_freq"
    if "layer_type" in inspect.signature(rotary.forward).parameters and not hasattr(rotary, buffer):
        options["layer_type"] = config.layer_types[layer]
        buffer = f"{config.layer_types[layer]}_inv_freq"
    positions = torch.tensor([[0, length - 1]])
    if hasattr(rotary, "mrope_section"):
        positions = positions.expand(3, 1, 2)
    # Cosines and sines, or complex numbers. Either way the first is not turned.
    first = rotary(torch.zeros(1), positions, **options)[0].flatten()[0]
    return getattr(rotary, buffer).tolist(), first.abs().item()


def _is_traditional(stock: Any, config: Any) -> bool:
    if "rope_interleave" in declared_fields(config):
        return bool(config.rope_interleave)
    return bool(getattr(stock, "traditional", type(stock).__name__ == "DeepseekV2YarnRotaryEmbedding"))
