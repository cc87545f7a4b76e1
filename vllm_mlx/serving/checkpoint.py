"""The model that vLLM's options name, as an mlx-lm module."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from mlx.nn.layers.positional_encoding import RoPE
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from vllm_mlx.runtime.backbones import backbone_classes
from vllm_mlx.runtime.layers import LayerShape
from vllm_mlx.runtime.loading import family, load_weights
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.vision.families import load_vision_model
from vllm_mlx.serving.dtypes import to_mlx_dtype
from vllm_mlx.serving.model_config import mlx_config, sliding_window
from vllm_mlx.serving.quantization import BITS

logger = init_logger(f"vllm.{__name__}")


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
    _warn_of_known_differences(model)
    return _loader(model)(
        folder,
        to_mlx_dtype(model.dtype),
        bits=BITS.get(model.quantization),
        config=mlx_config(model),
        trust_remote_code=model.trust_remote_code,
    )


def _loader(model: ModelConfig) -> Callable[..., Any]:
    if model.runner_type == "pooling":
        return partial(load_weights, classes=backbone_classes)
    return load_vision_model if model.supports_multimodal_inputs else load_weights


def _warn_of_known_differences(options: ModelConfig) -> None:
    """Differences from transformers that no general check below finds."""
    model_type, text = options.hf_config.model_type, options.hf_text_config
    difference = None
    if model_type == "ernie4_5_moe":
        difference = "chooses experts without their routing bias"
    elif model_type == "falcon_h1" and (text.key_multiplier, text.attention_in_multiplier) != (1, 1):
        difference = "leaves key_multiplier off its keys, and attention_in_multiplier off its values"
    elif model_type == "minimax_m3_vl":
        share = (getattr(text, "rope_parameters", None) or {}).get("partial_rotary_factor", 1)
        if text.rotary_dim != (channels := int(share * text.head_dim)):
            difference = f"rotates {text.rotary_dim} channels (rotary_dim), not transformers' {channels}"
    if difference:
        logger.warning(
            "mlx-lm's %s model %s, so its output may differ from the original's.", model_type, difference
        )


def warn_of_an_ignored_window(options: ModelConfig, model: ServedModel) -> None:
    """mlx-lm runs some families, such as Gemma 2, without their sliding window."""
    window = sliding_window(options)
    is_used = window and window < options.max_model_len
    if is_used and not any(isinstance(layer, LayerShape) and layer.window for layer in model.layers):
        logger.warning(
            "mlx-lm's %s model keeps no sliding window, so after %d tokens its output may differ from the "
            "original model's. --max-model-len %d rules that out.",
            family(model.module),
            window,
            window,
        )


def warn_of_ignored_rope_settings(options: ModelConfig, model: ServedModel) -> None:
    """mlx-lm builds a plain RoPE for some families, such as Mixtral, whatever the configuration asks for."""
    ropes = [part for part in model.module.modules() if re.search("rope|rotary", type(part).__name__, re.I)]
    if not ropes or any(type(rope) is not RoPE for rope in ropes):
        return
    stated = getattr(options.hf_text_config, "rope_parameters", None) or {}
    kinds = getattr(options.hf_text_config, "layer_types", None) or ()
    by_layer_type = [stated[kind] for kind in dict.fromkeys(kinds) if stated.get(kind)]
    ignored = []
    for settings in by_layer_type or [stated]:
        kind, share = settings.get("rope_type", "default"), settings.get("partial_rotary_factor", 1)
        if kind != "default" and all(rope.scale == 1 for rope in ropes):
            ignored.append(f"the {kind} RoPE scaling")
        if share < 1 and all(rope.dims == options.get_head_size() for rope in ropes):
            ignored.append(f"a partial_rotary_factor of {share:g}")
        if (
            by_layer_type
            and (base := settings.get("rope_theta"))
            and all(rope.base != base for rope in ropes)
        ):
            ignored.append(f"a rope_theta of {base:g}")
    if ignored:
        logger.warning(
            "mlx-lm's %s model ignores %s, so its output may differ from the original's.",
            family(model.module),
            " and ".join(dict.fromkeys(ignored)),
        )
