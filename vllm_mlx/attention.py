"""The KV cache, described in vLLM's terms."""

from typing import ClassVar, NoReturn

import torch
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from vllm_mlx.runtime.layers import LayerShape
from vllm_mlx.serving.dtypes import to_torch_dtype
from vllm_mlx.serving.quantization import KV_CACHE_8BIT

_NO_TORCH_LAYERS = "On MLX, attention runs inside mlx-lm's models and not in vLLM's torch layers."


class MLXAttentionBackend(AttentionBackend):
    """The pool is ordered by block, layer, head, token and channel. Any block and head size will do."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", KV_CACHE_8BIT]
    layout: ClassVar[str] = "BLHNC"

    @staticmethod
    def get_name() -> str:
        return "MLX"

    @staticmethod
    def get_impl_cls() -> NoReturn:
        raise NotImplementedError(_NO_TORCH_LAYERS)

    @staticmethod
    def get_builder_cls() -> NoReturn:
        raise NotImplementedError(_NO_TORCH_LAYERS)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @staticmethod
    def layer_config(layer: LayerShape, block_size: int) -> KVCacheLayerConfig:
        spec = AttentionSpec(
            block_size=block_size,
            num_kv_heads=layer.heads,
            head_size=layer.key_size,
            head_size_v=layer.value_size,
            dtype=to_torch_dtype(layer.dtype),
        )
        if layer.window is None:
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(spec, sliding_window=layer.window)
