"""The families whose images are served, and loading one of them."""

import copy
import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from vllm_mlx.runtime.loading import UnsupportedModelError, cast_weights, explaining, quantize_to, with_config
from vllm_mlx.runtime.vision.adapter import Adapter
from vllm_mlx.runtime.vision.gemma3 import Gemma3
from vllm_mlx.runtime.vision.idefics3 import Idefics3
from vllm_mlx.runtime.vision.qwen3_5 import Qwen3_5
from vllm_mlx.runtime.vision.qwen3_vl import Qwen3VL
from vllm_mlx.runtime.vlm_import import keeping_auto_processor

# By `model_type`.
ADAPTERS: dict[str, type[Adapter]] = {
    "gemma3": Gemma3,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
}


def load_vision_model(
    folder: Path,
    dtype: mx.Dtype,
    *,
    config: dict[str, Any],
    bits: int | None = None,
    trust_remote_code: bool = False,
) -> Adapter:
    """As `load_weights`, with mlx-vlm. `bits` leaves the encoder as it is, as mlx_vlm.convert does."""
    adapter, config = ADAPTERS[config["model_type"]], copy.deepcopy(config)
    with (
        explaining("mlx-vlm", folder, ". For text alone, try --language-model-only."),
        keeping_auto_processor(),
    ):
        from mlx_vlm.utils import load_model

        adapter.configure(config)
        with with_config(folder, json.dumps(config, default=str)) as view:
            model = load_model(view, lazy=True, trust_remote_code=trust_remote_code)
    # mlx-vlm drops the parts that a checkpoint has no weights for.
    if any(getattr(model, name, True) is None for name in ("vision_model", "vision_tower")):
        raise UnsupportedModelError(f"{folder} has no image encoder. For text, add --language-model-only.")
    cast_weights(model, dtype)
    quantize_to(bits, model.language_model, config, folder)
    return adapter(model)
