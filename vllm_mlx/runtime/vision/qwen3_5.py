"""Qwen3.5: Qwen3-VL's encoder and positions, before a model that is mostly recurrent."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache

from vllm_mlx.runtime.vision.adapter import Features
from vllm_mlx.runtime.vision.qwen3_vl import Qwen3VL


class Qwen3_5(Qwen3VL):
    @staticmethod
    def configure(config: dict[str, Any]) -> None:
        Qwen3VL.configure(config)
        if (kind := config["text_config"]["rope_parameters"]["rope_type"]) not in ("default", "yarn"):
            raise ValueError(f"it would ignore the model's {kind} RoPE scaling")

    def make_cache(self) -> list[Any]:
        return [ArraysCache(2) if layer.is_linear else KVCache() for layer in self.model.layers]

    def __call__(
        self, tokens: mx.array, cache: list[Any], features: Features | None = None, shifts: mx.array | int = 0
    ) -> Any:
        caches = [_with_vlm_methods(layer) if isinstance(layer, ArraysCache) else layer for layer in cache]
        return super().__call__(tokens, caches, features, shifts)


def _with_vlm_methods(cache: ArraysCache) -> Any:
    """mlx-vlm's kind of cache, which writes to the same list of arrays."""
    from mlx_vlm.models.cache import ArraysCache as VlmArraysCache

    view = VlmArraysCache(0)
    view.cache = cache.cache
    return view
