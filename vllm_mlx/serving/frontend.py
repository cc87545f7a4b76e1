"""Changes to how vLLM's server reads a request and words its answer. It has no hooks for them."""

import functools
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_mlx.serving.loras import CANNOT_BE_LOADED


def install(config: VllmConfig) -> None:
    if config.model_config.runner_type == "pooling":
        _keep_prompts_whole()
    if config.lora_config:
        _blame_bad_adapters_on_the_client()


@functools.cache
def _keep_prompts_whole() -> None:
    from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
    from vllm.entrypoints.pooling.scoring.io_processor import CrossEncoderIOProcessor

    stock_text, stock_pair = PoolingIOProcessor.render, CrossEncoderIOProcessor.render

    def render_text(processor: Any, request: dict[str, Any]) -> Any:
        return stock_text(processor, _without_padding(request))

    def render_pair(processor: Any, request: dict[str, Any]) -> Any:
        options = _truncating_by_tokenizer(request["tok_params"], processor.tokenizer)
        return stock_pair(processor, _without_padding(request | {"tok_params": options}))

    PoolingIOProcessor.render, CrossEncoderIOProcessor.render = render_text, render_pair


def _without_padding(request: dict[str, Any]) -> dict[str, Any]:
    """vLLM pads with no mask, so the model would read the padding as text. Masked, it changes nothing."""
    return request | {"tok_params": replace(request["tok_params"], pad_prompt_tokens=None)}


def _truncating_by_tokenizer(options: Any, tokenizer: Any) -> Any:
    """Given a side, vLLM slices a pair's tokens itself, and so cuts off the special ones."""
    is_usual = options.truncation_side in (None, tokenizer.truncation_side)
    if options.truncate_prompt_tokens is not None and not is_usual:
        raise VLLMValidationError(
            f"On MLX, a reranker's truncation_side can only be its tokenizer's: {tokenizer.truncation_side}.",
            parameter="truncation_side",
        )
    return replace(options, truncation_side=None)


@functools.cache
def _blame_bad_adapters_on_the_client() -> None:
    """vLLM answers any failure to load an adapter with a 500, unless its folder is missing."""
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    stock_load = OpenAIServingModels.load_lora_adapter

    @functools.wraps(stock_load)
    async def load_lora_adapter(*args: Any, **kwargs: Any) -> Any:
        answer = await stock_load(*args, **kwargs)
        # Only an error's text comes back from the engine's process.
        if not isinstance(answer, str) and CANNOT_BE_LOADED in answer.error.message:
            answer.error.type, answer.error.code = "BadRequestError", HTTPStatus.BAD_REQUEST.value
        return answer

    OpenAIServingModels.load_lora_adapter = load_lora_adapter
