"""The model's configuration as vLLM resolved it, in the terms that mlx-lm reads."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm.config import ModelConfig
from vllm.config import model as vllm_model
from vllm.transformers_utils import config as vllm_configs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

_stock_dtype = vllm_model._get_and_verify_dtype
_HALF_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
# vLLM renames methods for its own kernels, while mlx-lm knows the checkpoint's names.
_FROM_THE_FILE_ONLY = ("quantization_config", "model_file")


class StoredDtypeParser(vllm_configs.HFConfigParser):
    """Lets `--dtype auto` follow the weights. mlx_lm.convert changes their type, and not the config's."""

    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, **options: Any
    ) -> tuple[dict[str, Any], PreTrainedConfig]:
        stated, config = super().parse(model, trust_remote_code, revision, **options)
        header = vllm_configs.get_safetensors_params_metadata(str(model), revision=revision)
        types = (tensor["dtype"] for name, tensor in header.items() if name != "__metadata__")
        floats = Counter(name for name in types if name in ("F32", *_HALF_TYPES))
        if floats and (usual := floats.most_common(1)[0][0]) in _HALF_TYPES:
            config.dtype = _HALF_TYPES[usual]
        elif floats and config.dtype is None:
            # vLLM would read the header itself, and fail on the null metadata that MLX writes.
            config.dtype = torch.float32
        if config.model_type == "xlm-roberta":
            # transformers 5 no longer saves this field, and vLLM reads it.
            vars(config).setdefault("position_embedding_type", "absolute")
        return stated, config


def _choose_dtype(model: str, config: Any, dtype: Any, **options: Any) -> Any:
    """`--dtype auto` keeps a reranker in float32. In float16, documents with close scores change places."""
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    keeps_float32 = dtype == "auto" and is_classifier and config.dtype == torch.float32
    return _stock_dtype(model, config, "float32" if keeps_float32 else dtype, **options)


def register_parser() -> None:
    vllm_model._get_and_verify_dtype = _choose_dtype
    # The public decorator would warn at every start that the format is taken.
    vllm_configs._CONFIG_FORMAT_TO_CONFIG_PARSER["hf"] = StoredDtypeParser


def mlx_config(model: ModelConfig) -> dict[str, Any]:
    stated = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    return translate(stated or {}, model.hf_config, model.hf_overrides or {})


def translate(stated: dict[str, Any], resolved: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """The file's values and the user's overrides, with transformers' defaults for what neither gives."""
    defaults = resolved.to_dict()
    defaults |= {alias: defaults[name] for alias, name in resolved.attribute_map.items() if name in defaults}
    config = {key: value for key, value in defaults.items() if value is not None}
    for key in _FROM_THE_FILE_ONLY:
        config.pop(key, None)
    if "id2label" in config:
        config["num_labels"] = len(config["id2label"])
    config |= _untagged(stated) | overrides
    for key, part in vars(resolved).items():
        if isinstance(part, PreTrainedConfig):
            config[key] = translate(stated.get(key) or {}, part, overrides.get(key) or {})
    if "text_config" in config and config.get("tie_word_embeddings") is False:
        config["text_config"].setdefault("tie_word_embeddings", False)
    if rope := _rope_parameters(stated, defaults, overrides):
        derived = _older_rope_fields(rope) | {"rope_parameters": rope}
        # A file from transformers 4 has these fields as mlx-lm knows them.
        is_newer = stated.get("rope_parameters") or overrides.keys() & derived.keys()
        config |= {key: value for key, value in derived.items() if is_newer or key not in stated}
    if config.get("model_type") == "granitemoehybrid":
        config |= _older_granite_fields(config)
    if config.get("model_type") == "mimo_v2_flash":
        # The file's field leaves out the token itself, and mlx-lm takes it for the whole window.
        config["sliding_window_size"] = defaults.get("sliding_window") or config["sliding_window_size"]
        config["layernorm_epsilon"] = defaults.get("rms_norm_eps") or config["layernorm_epsilon"]
    if config.get("model_type") == "exaone4" and config.get("sliding_window"):
        # mlx-lm wants a letter for each layer: local or global.
        letters = ("L" if kind == "sliding_attention" else "G" for kind in config["layer_types"])
        config["sliding_window_pattern"] = "".join(letters)
    return _older_layer_fields(config) | config


def _untagged(value: Any) -> Any:
    """transformers writes an infinite limit as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        return (
            float(value["__float__"]) if "__float__" in value else {k: _untagged(v) for k, v in value.items()}
        )
    return [_untagged(item) for item in value] if isinstance(value, list) else value


def _rope_parameters(
    stated: dict[str, Any], defaults: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any] | None:
    rope = defaults.get("rope_parameters")
    if not isinstance(rope, dict) or _is_by_layer_type(rope):
        return rope
    # An override of the scaling alone keeps the checkpoint's base, where transformers would take its default.
    sources = (overrides, overrides.get("rope_parameters"), overrides.get("rope_scaling"))
    for source in (*sources, stated.get("rope_parameters"), stated):
        if source and source.get("rope_theta"):
            return rope | {"rope_theta": source["rope_theta"]}
    return rope


def _is_by_layer_type(rope: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _older_rope_fields(rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps only `rope_parameters`, which most of mlx-lm's models ignore."""
    fields = {}
    if _is_by_layer_type(rope):
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        fields = {"rope_local_base_freq": local, "swa_rope_theta": local}
        rope = rope.get("full_attention") or {}
    share, kind = rope.get("partial_rotary_factor"), rope.get("rope_type", rope.get("type", "default"))
    fields |= dict.fromkeys(("rope_theta", "rotary_emb_base"), rope.get("rope_theta"))
    fields |= dict.fromkeys(("partial_rotary_factor", "rotary_pct"), share)
    scaling = None if kind == "default" else rope | {"type": kind, "rope_type": kind}
    return {key: value for key, value in fields.items() if value is not None} | {"rope_scaling": scaling}


def _older_layer_fields(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 lists the layers, where mlx-lm wants the period and head size of full attention."""
    kinds = config.get("layer_types") or []
    if "full_attention" not in kinds:
        return {}
    first = kinds.index("full_attention")
    own = {int(index): values for index, values in config.get("per_layer_config", {}).items()}.get(first, {})
    fields = dict.fromkeys(("sliding_window_pattern", "full_attention_interval"), first + 1)
    fields |= {
        "global_head_dim": own.get("head_dim"),
        "num_global_key_value_heads": own.get("num_key_value_heads"),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _older_granite_fields(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 renames the layers, and applies RoPE only if asked; mlx-lm, unless told not to."""
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    return {
        "layer_types": [names.get(kind, kind) for kind in config["layer_types"]],
        "position_embedding_type": "rope" if config.get("position_embedding_type") == "rope" else "nope",
    }
