"""The names that --quantization takes. mlx-lm does the work; vLLM only has to know them."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

BITS = {"mlx-4bit": 4, "mlx-8bit": 8}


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


def register() -> None:
    supported = current_platform.supported_quantization
    before = list(supported)
    for method in (MLX4Bit, MLX8Bit):
        if method.name not in QUANTIZATION_METHODS:
            register_quantization_config(method.name)(method)
    # Registering appends to the platform's list, which has these names already.
    supported[:] = before
