"""The model that vLLM's options name, as an mlx-lm module."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from vllm.config import ModelConfig, VllmConfig

from vllm_mlx.runtime.backbones import backbone_classes
from vllm_mlx.runtime.loading import UnsupportedModelError, load_weights
from vllm_mlx.runtime.vision.families import load_vision_model
from vllm_mlx.serving.dtypes import to_mlx_dtype
from vllm_mlx.serving.fidelity.fields import refuse_unserved_values, unread_fields
from vllm_mlx.serving.fidelity.layers import correct_layers
from vllm_mlx.serving.fidelity.reference import text_config
from vllm_mlx.serving.fidelity.rope import hide_scaling, replace_ropes
from vllm_mlx.serving.fidelity.weights import corrected_classes
from vllm_mlx.serving.fidelity.windows import honour_windows
from vllm_mlx.serving.model_config import mlx_config
from vllm_mlx.serving.quantization import BITS

load_text_model = partial(load_weights, classes=corrected_classes)


def load_checkpoint(config: VllmConfig) -> Any:
    model = config.model_config
    folder = Path(model.model)
    if not folder.is_dir():
        folder = Path(
            snapshot_download(
                model.model,
                revision=model.revision,
                token=model.hf_token,
                cache_dir=config.load_config.download_dir,
                allow_patterns=["*config.json", "model*.safetensors", "*.py"],
            )
        )
    loader = partial(
        _loader(model), bits=BITS.get(model.quantization), trust_remote_code=model.trust_remote_code
    )
    dtype = to_mlx_dtype(model.dtype)
    return load_faithfully(loader, folder, dtype, mlx_config(model), model.hf_config, model.max_model_len)


def load_faithfully(
    loader: Callable[..., Any],
    folder: Path,
    dtype: mx.Dtype,
    config: dict[str, Any],
    resolved: Any,
    max_length: int,
) -> Any:
    """A module that computes what transformers does, for sequences up to `max_length`, or else an error.

    `config` is in mlx-lm's terms, and `resolved` is transformers' object.
    """
    config, text = copy.deepcopy(config), text_config(resolved)
    fields = config.get("text_config", config)
    if fields.get("rope_parameters"):
        # An override of the scaling alone has kept the checkpoint's base only here.
        text.rope_parameters = copy.deepcopy(fields["rope_parameters"])
    refuse_unserved_values(text)
    hide_scaling(fields, text)
    try:
        module = loader(folder, dtype, config=config)
    except UnsupportedModelError as error:
        unread = unread_fields(config, text)
        if unread:
            raise UnsupportedModelError(f"{error}\nIt has no argument for {', '.join(unread)}.") from error
        raise
    correct_layers(module, config["model_type"], text)
    replace_ropes(module, text, max_length)
    honour_windows(module, text, max_length)
    return module


def _loader(model: ModelConfig) -> Callable[..., Any]:
    if model.runner_type == "pooling":
        return partial(load_weights, classes=backbone_classes)
    return load_vision_model if model.supports_multimodal_inputs else load_text_model
