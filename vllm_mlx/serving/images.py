"""vLLM's side of images: its options, its requests, and the memory that the encoder needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.config.multimodal import VideoDummyOptions
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams

from vllm_mlx.runtime.images import Image
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.vision.families import ADAPTERS
from vllm_mlx.runtime.vlm_import import require_mlx_vlm
from vllm_mlx.serving.quantization import AS_STORED

_FOR_TEXT = " For text, add --language-model-only."


def configure(config: VllmConfig) -> None:
    """Set vLLM up for images alone, or for text alone."""
    model = config.model_config
    if not model.supports_multimodal_inputs:
        # Left as multimodal, vLLM would let an image's placeholder through to the embedding.
        model.multimodal_config = None
        return
    media = model.multimodal_config
    media.limit_per_prompt["video"] = VideoDummyOptions(count=0)
    # By default some models' pixels arrive as raw bytes, for vLLM's own model to normalize.
    media.mm_device_do_normalize = False
    if ADAPTERS[model.hf_config.model_type].whole_images:
        config.scheduler_config.disable_chunked_mm_input = True


def check_model(config: VllmConfig) -> None:
    model = config.model_config
    family = model.hf_config.model_type
    if model.runner_type != "generate":
        raise ValueError(f"{model.model} takes images, and embeddings of images are not supported on MLX.")
    if family not in ADAPTERS:
        raise ValueError(
            f"{model.model} is a {family} model that takes more than text. On MLX, images are supported for "
            f"{', '.join(ADAPTERS)}.{_FOR_TEXT}"
        )
    if not model.multimodal_config.get_limit_per_prompt("image"):
        raise ValueError(f"With no images allowed only video is left, which MLX does not support.{_FOR_TEXT}")
    require_mlx_vlm(f"{model.model} takes images, which", _FOR_TEXT)
    if ADAPTERS[family].whole_images:
        _require_one_step(config, model.hf_config.mm_tokens_per_image)


def _require_one_step(config: VllmConfig, tokens: int) -> None:
    """vLLM's scheduler would wait for ever for a step that holds the whole image."""
    scheduler = config.scheduler_config
    limits = {
        "--max-num-batched-tokens": scheduler.max_num_batched_tokens,
        "--max-num-scheduled-tokens": scheduler.max_num_scheduled_tokens,
        "--long-prefill-token-threshold": scheduler.long_prefill_token_threshold,
    }
    for option, limit in limits.items():
        if limit and limit < tokens:
            raise ValueError(
                f"An image takes {tokens} tokens or more, which must share a step, and {option} is {limit}. "
                "Raise it."
            )


def unsupported_options(config: VllmConfig) -> dict[str, object]:
    model, media = config.model_config, config.model_config.multimodal_config
    video = media.limit_per_prompt.get("video")
    return {
        "video in --limit-mm-per-prompt": video and video.count,
        # A step ends at each saved state, so an image that spans one would never be scheduled.
        "--disable-chunked-mm-input with a recurrent model": model.is_hybrid
        and config.scheduler_config.disable_chunked_mm_input,
        "--enable-mm-embeds": media.enable_mm_embeds,
        "--mm-encoder-only": media.mm_encoder_only,
        "--mm-encoder-attn-backend": media.mm_encoder_attn_backend,
        "--mm-encoder-attn-dtype": media.mm_encoder_attn_dtype,
        "--mm-processor-cache-type shm": media.mm_processor_cache_type == "shm",
        "--mm-tensor-ipc torch_shm": media.mm_tensor_ipc == "torch_shm",
        "--video-pruning-rate": media.video_pruning_rate,
        "--tensor-parallel-size with images": config.parallel_config.tensor_parallel_size > 1,
        "images with a checkpoint that mlx_vlm.convert did not quantize": model.quantization == AS_STORED,
    }


def check_request(inputs: Mapping[str, Any], params: SamplingParams) -> None:
    for position in inputs["mm_placeholders"].get("image", ()):
        places = _places(position)
        # A prompt's last token runs among the decoding rows, which take no features.
        if places[-1] == len(inputs["prompt_token_ids"]) - 1:
            raise VLLMValidationError("On MLX, a prompt needs at least one token after its last image.")
        if places[0] < (params.prompt_logprob_start or 0) <= places[-1]:
            raise VLLMValidationError(
                "On MLX, prompt_logprob_start cannot lie inside an image.", parameter="prompt_logprob_start"
            )


def check_image(config: VllmConfig, feature: MultiModalFeatureSpec) -> None:
    """Refuse an image that the encoder cannot take, or that no step can hold."""
    image, hf_config = to_image(feature), config.model_config.hf_config
    adapter = ADAPTERS[hf_config.model_type]
    if image.inputs and adapter.count_features(hf_config, image.inputs) != len(image.places):
        raise VLLMValidationError(
            f"The model's encoder cannot make this image's {len(image.places)} tokens from pixels of shape "
            f"{tuple(image.inputs['pixel_values'].shape)}. Check --mm-processor-kwargs."
        )
    if config.scheduler_config.disable_chunked_mm_input:
        try:
            _require_one_step(config, feature.mm_position.length)
        except ValueError as error:
            raise VLLMValidationError(str(error)) from error


def to_image(feature: MultiModalFeatureSpec) -> Image:
    inputs = feature.data.get_data() if feature.data else {}
    return Image(feature.identifier, _places(feature.mm_position), inputs)


def _places(position: PlaceholderRange) -> Any:
    marked = position.is_embed
    return position.offset + (
        np.arange(position.length) if marked is None else np.flatnonzero(marked.numpy())
    )


def encoder_bytes(config: VllmConfig, model: ServedModel) -> int:
    """The features that vLLM's scheduler lets us keep, and the work on the largest image."""
    options = config.model_config
    if not options.supports_multimodal_inputs:
        return 0
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    largest = min(budget.mm_max_toks_per_item["image"], options.max_model_len)
    token_bytes = model.module.levels * options.get_hidden_size() * options.dtype.itemsize
    activations = model.module.tower(largest).activations(options.dtype.itemsize)
    return int(budget.encoder_cache_size * token_bytes + activations)
