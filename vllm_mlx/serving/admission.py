"""Checks of a request that need the engine's configuration, which `Platform.validate_request` is not given.

vLLM has no hook for them, so two of its methods are wrapped. An error here fails one request, with a 400. The
same error in the worker would end the engine.
"""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_mlx.serving import images, pooling


@functools.cache
def install() -> None:
    stock_preprocess, stock_add = EngineCore.preprocess_add_request, LLMEngine.add_request

    @functools.wraps(stock_preprocess)
    def preprocess_add_request(core: EngineCore, *args: Any, **kwargs: Any) -> Any:
        # vLLM's part first: its cache of pixels must see every request, even one that we refuse.
        request, wave = stock_preprocess(core, *args, **kwargs)
        for feature in request.mm_features:
            images.check_image(core.vllm_config, feature)
        if request.pooling_params:
            pooling.check_request(core.vllm_config.model_config, request.pooling_params)
        return request, wave

    @functools.wraps(stock_add)
    def add_request(engine: LLMEngine, request_id: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock_add(engine, request_id, *args, **kwargs)
        except VLLMValidationError:
            # With the engine in this process, `LLM` would wait for the refused request for ever.
            engine.abort_request([request_id])
            raise

    EngineCore.preprocess_add_request, LLMEngine.add_request = preprocess_add_request, add_request
