"""The names that --quantization and --kv-cache-dtype take. MLX does the work; vLLM only has to know them."""

from typing import Any

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode

BITS = {"mlx-4bit": 4, "mlx-8bit": 8}
KV_CACHE_8BIT = "mlx-8bit"
# Stands for any of the methods below, so that vLLM looks for none of its own kernels.
AS_STORED = "mlx-checkpoint"
# The `quant_method` names that mlx-lm loads. It refuses some of their variants.
STORED_METHODS = {"awq", "bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8"}
STORED_METHODS |= {"gpt_oss_mxfp4", "modelopt_fp4"}  # as vLLM renames two of them


class _MLXQuantization(QuantizationConfig):
    name: str

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(current_platform.supported_dtypes)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_MLXQuantization":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        # MLX checkpoints name no method, which vLLM would take for a mismatch with the user's choice.
        return cls.name if user_quant == cls.name and not hf_quant_cfg.get("quant_method") else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        """There are no torch layers to quantize."""


class MLX4Bit(_MLXQuantization):
    name = "mlx-4bit"


class MLX8Bit(_MLXQuantization):
    name = "mlx-8bit"


class AsStored(_MLXQuantization):
    name = AS_STORED

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        method = hf_quant_cfg.get("quant_method")
        return (
            cls.name if method in STORED_METHODS and user_quant in (None, cls.name, *STORED_METHODS) else None
        )


# On import, since a spawned engine needs the name too, and calls no `register`.
@register_kv_cache_dtype(KV_CACHE_8BIT)
class _QuantizedKVCache:
    name = KV_CACHE_8BIT

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register() -> None:
    supported = current_platform.supported_quantization
    before = list(supported)
    for method in (MLX4Bit, MLX8Bit, AsStored):
        if method.name not in QUANTIZATION_METHODS:
            register_quantization_config(method.name)(method)
    # Registering appends to the platform's list, which is to have only the names that users give.
    supported[:] = before
