"""Checking a request against the engine's configuration, and loading its adapter.

`Platform.validate_request` is given neither, and vLLM has no other hook, so two of its methods are wrapped.
An error here fails one request, with a 400. The same error in a step would end the engine.
"""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_mlx.serving import images, long_rope, pooling


@functools.cache
def install() -> None:
    stock_preprocess, stock_add = EngineCore.preprocess_add_request, LLMEngine.add_request

    @functools.wraps(stock_preprocess)
    def preprocess_add_request(core: EngineCore, *args: Any, **kwargs: Any) -> Any:
        # vLLM's part first: its cache of pixels must see every request, even one that we refuse.
        request, wave = stock_preprocess(core, *args, **kwargs)
        for feature in request.mm_features:
            images.check_image(core.vllm_config, feature)
        if request.resumable and (original := long_rope.original_length(core.vllm_config)):
            raise VLLMValidationError(f"With LongRoPE, streaming input needs --max-model-len {original}.")
        if request.pooling_params:
            pooling.check_request(core.vllm_config.model_config, request.pooling_params)
        if request.lora_request:
            request.lora_request = core.model_executor.driver_worker.loras.load(request.lora_request)
            # Its keys in the prefix cache now depend on the adapter's weights.
            request.block_hashes.clear()
            request.update_block_hashes()
        return request, wave

    @functools.wraps(stock_add)
    def add_request(engine: LLMEngine, request_id: str, *args: Any, **kwargs: Any) -> Any:
        if (lora := kwargs.get("lora_request")) and engine.vllm_config.lora_config:
            # An engine in another process would report a bad adapter only in a result with no text.
            tried = vars(engine).setdefault("_mlx_loaded_loras", set())
            if (lora, lora.lora_path) not in tried:
                engine.engine_core.add_lora(lora)
                tried.add((lora, lora.lora_path))
        try:
            return stock_add(engine, request_id, *args, **kwargs)
        except VLLMValidationError:
            # With the engine in this process, `LLM` would wait for the refused request for ever.
            engine.abort_request([request_id])
            raise

    EngineCore.preprocess_add_request, LLMEngine.add_request = preprocess_add_request, add_request
