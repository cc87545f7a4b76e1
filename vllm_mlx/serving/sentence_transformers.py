"""Refusing the sentence-transformers settings that vLLM would skip, and so give other vectors for."""

import re
from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils import config as vllm_configs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

# Under their older and newer names.
_SERVED_MODES = ("cls_token", "cls", "mean_tokens", "mean", "lasttoken")
_KINDS = {
    module_type: kind
    for kind, module_types in {
        "Transformer": vllm_configs._ST_TRANSFORMER_MODULE_TYPES,
        "Pooling": vllm_configs._ST_POOLING_MODULE_TYPES,
        "Dense": vllm_configs._DENSE_MODULE_TYPES,
        "Normalize": vllm_configs._ST_NORMALIZE_MODULE_TYPES,
    }.items()
    for module_type in module_types
}
_SERVED_ORDER = {
    "embed": "Transformer|(Transformer )?Pooling( Dense)*( Normalize)?",
    "classify": "Transformer",
}


def check_modules(model: ModelConfig, task: str) -> None:
    modules = get_hf_file_to_dict("modules.json", model.model, model.revision)
    if not modules:
        return
    kinds = [_KINDS.get(module["type"], module["type"]) for module in modules]
    if not re.fullmatch(_SERVED_ORDER[task], " ".join(kinds)):
        raise ValueError(
            f"{model.model} has the sentence-transformers modules {', '.join(kinds)}. On MLX, only an "
            "embedding model can have any after its Transformer: Pooling, Dense and Normalize, in that order."
        )
    if "Pooling" not in kinds or model._pooler_config_sources["seq_pooling_type"] == "user":
        return
    folder = modules[kinds.index("Pooling")]["path"]
    name = vllm_configs.get_sentence_transformers_module_file(model.model, folder, "config.json")
    modes = _pooling_modes(get_hf_file_to_dict(name, model.model, model.revision) or {})
    is_read = model._pooler_config_sources["seq_pooling_type"] == "sentence_transformers"
    if len(modes) != 1 or modes[0] not in _SERVED_MODES or not is_read:
        raise ValueError(
            f"{model.model} pools by {' and '.join(modes) or 'no stated mode'}, but would be served with "
            f"{model.pooler_config.seq_pooling_type} pooling. To choose one of CLS, MEAN and LAST instead, "
            """add --pooler-config '{"seq_pooling_type": "MEAN"}'."""
        )


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    if modes := settings.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else list(modes)
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, is_on in settings.items() if key.startswith(prefix) and is_on]
