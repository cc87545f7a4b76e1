"""The model that vLLM's options name, as an mlx-lm module."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from vllm.config import VllmConfig

from vllm_mlx.runtime.model import load_weights
from vllm_mlx.serving.dtypes import to_mlx_dtype
from vllm_mlx.serving.quantization import BITS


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
    return load_weights(
        folder,
        to_mlx_dtype(model.dtype),
        bits=BITS[model.quantization] if model.quantization else None,
        overrides=model.hf_overrides,
        trust_remote_code=model.trust_remote_code,
    )
