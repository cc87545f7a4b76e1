"""Reading an adapter's folder, as mlx_lm.lora or PEFT wrote it.

This runs beside the thread that drives the model, so torch does the arithmetic and MLX only holds the result.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import safetensors.torch
import torch
from safetensors import SafetensorError
from vllm.config.lora import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper

from vllm_mlx.runtime.lora import Lora, Target, Update, layer_name

# A path, its layer, matrices of shapes (rank, inputs) and (outputs, rank), and the scale of their product.
Factors = tuple[str, Target, torch.Tensor, torch.Tensor, float]
# mlx-lm folds constant factors into these families' weights, and a converted checkpoint shows no trace of it.
_RESCALED_FAMILIES = ("falcon_h1",)


def read_lora(folder: Path, family: str, targets: Mapping[str, Target], options: LoRAConfig) -> Lora:
    """The adapter for these layers of a model, or an error that says why it cannot be served."""
    digest = hashlib.sha256()

    def read(name: str, parse: Callable[[bytes], Any]) -> Any:
        # Once, so that the digest is of the weights that are used even while a trainer replaces the file.
        try:
            content = (folder / name).read_bytes()
        except FileNotFoundError as error:
            # The server hides absolute paths from its clients, and the file's name with them.
            raise ValueError(f"it has no {name}") from error
        digest.update(content)
        try:
            return dict(parse(content))
        except (ValueError, TypeError, SafetensorError) as error:
            raise ValueError(f"its {name} is damaged or incomplete ({error})") from error

    config = read("adapter_config.json", json.loads)
    is_peft = "peft_type" in config or "lora_alpha" in config
    kind = config.get("peft_type" if is_peft else "fine_tune_type", "lora")
    if str(kind).lower() != "lora":
        raise ValueError(f"it is of the kind {kind}, and only LoRA is supported")
    if is_peft and family in _RESCALED_FAMILIES:
        raise ValueError(
            f"it is from PEFT, and mlx-lm rescales the weights of {family} models. "
            "Merge it into the model with PEFT's merge_and_unload"
        )
    tensors = read("adapter_model.safetensors" if is_peft else "adapters.safetensors", safetensors.torch.load)
    factors = _peft(tensors, config, targets, options) if is_peft else _mlx_lm(tensors, config, targets)
    updates = {}
    for path, target, down, up, scale in factors:
        if len(down) > options.max_lora_rank:
            raise ValueError(f"its rank is {len(down)}, and --max-lora-rank is {options.max_lora_rank}")
        matrices = [matrix.to(options.lora_dtype).contiguous() for matrix in (down, up.float() * scale)]
        if not all(matrix.isfinite().all() for matrix in matrices):
            raise ValueError(f"{path} has weights that are not finite")
        updates[target] = Update(*map(mx.array, matrices))
    return Lora(updates, digest.hexdigest())


def _mlx_lm(
    tensors: Mapping[str, torch.Tensor], config: dict[str, Any], targets: Mapping[str, Target]
) -> Iterator[Factors]:
    scale = (config.get("lora_parameters") or {}).get("scale")
    if scale is None:
        raise ValueError("adapter_config.json has neither mlx-lm's lora_parameters.scale nor PEFT's fields")
    for path, down, up in _pairs(tensors, ".lora_a", ".lora_b"):
        yield path, _target_for(path, down.T, up.T, targets), down.T, up.T, scale


def _peft(
    tensors: Mapping[str, torch.Tensor],
    config: dict[str, Any],
    targets: Mapping[str, Target],
    options: LoRAConfig,
) -> Iterator[Factors]:
    helper = PEFTHelper.from_dict(config)
    helper.validate_legal(options)
    # Beside an adapter for the output layer, PEFT saves a copy of that layer's frozen weight.
    trained = {name: tensor for name, tensor in tensors.items() if not name.endswith(".base_layer.weight")}
    for path, down, up in _pairs(trained, ".lora_A.weight", ".lora_B.weight"):
        target = _target_for(path, down, up, targets)
        rank, scale = helper.get_rank_and_scaling(path.removeprefix("base_model.model."))
        if len(down) != rank:
            raise ValueError(f"{path} has rank {len(down)}, and adapter_config.json says {rank}")
        yield path, target, down, up, scale


def _pairs(
    tensors: Mapping[str, torch.Tensor], first: str, second: str
) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each layer's path and two matrices. No tensor may be left over."""
    paths = [
        name.removesuffix(first)
        for name in sorted(tensors)
        if name.endswith(first) and name.removesuffix(first) + second in tensors
    ]
    paired = {path + ending for path in paths for ending in (first, second)}
    for name, tensor in sorted(tensors.items()):
        if name not in paired:
            raise ValueError(f"the tensor {name} is not one of a pair of LoRA matrices")
        if tensor.ndim != 2:
            raise ValueError(f"the tensor {name} is not a matrix. Adapters of experts are not supported")
    if not paths:
        raise ValueError("it holds no tensors")
    return [(path, tensors[path + first], tensors[path + second]) for path in paths]


def _target_for(path: str, down: torch.Tensor, up: torch.Tensor, targets: Mapping[str, Target]) -> Target:
    target = targets.get(layer_name(path))
    if target is None:
        raise ValueError(
            f"the model has no linear layer {path} that can take an adapter. "
            "Those of experts, embeddings, image encoders and latent attention's kv_b_proj cannot"
        )
    if (down.shape[1], *up.shape) != (target.inputs, target.outputs, len(down)):
        raise ValueError(
            f"{path} has {target.inputs} inputs and {target.outputs} outputs, but its matrices are "
            f"{tuple(down.shape)} and {tuple(up.shape)}. Was it trained on another model?"
        )
    return target
