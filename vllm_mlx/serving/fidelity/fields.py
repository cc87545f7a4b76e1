"""Refusing the values of a configuration for which mlx-lm's model would give other tokens."""

import dataclasses
import re
from typing import Any

from mlx_lm.utils import _get_classes
from transformers.activations import ACT2CLS

from vllm_mlx.runtime.loading import UnsupportedModelError
from vllm_mlx.serving.fidelity.layers import ACTIVATIONS, PLAIN_MLPS
from vllm_mlx.serving.fidelity.reference import declared_fields, modeling_code

_OFF = (False, None)
# By the text model's type, the only values that are served.
_SERVED: dict[str, dict[str, tuple[object, ...]]] = {
    **{name: {"is_decoder": _OFF} for name in ("bert", "roberta", "xlm-roberta")},
    "ernie4_5_moe": {"moe_norm_min": (1e-12,)},
    "falcon_h1": dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), _OFF),
    "gemma3_text": {"use_bidirectional_attention": _OFF},
    "gemma4_text": {"use_bidirectional_attention": (None, "vision")},
    "gemma4_unified_text": {"use_bidirectional_attention": (None, "vision")},
    "gpt2": {"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": _OFF},
    "gpt_bigcode": {"scale_attn_weights": (True,), "multi_query": (True,)},
    "gpt_oss": {"swiglu_alpha": (1.702,), "swiglu_limit": (7,)},
    # mlx-lm normalizes queries and keys with 1e-6, which shows only beside a large epsilon.
    "llama4_text": {"rms_norm_eps": (1e-5, 1e-6)},
    "longcat_flash": {"router_bias": _OFF},
    "phimoe": {"num_experts_per_tok": (2,)},
}
_ACTIVATION_FIELDS = {"hidden_act", "hidden_activation", "activation_function"}
_ACTIVATION_FIELDS |= {"mlp_hidden_act", "mamba_hidden_act"}
# Their activation is fixed in transformers too, or mlx-lm or mlx-vlm checks the field itself.
_ANY_ACTIVATION = ("gpt_oss", "minimax_m3_vl_text", "bert", "roberta", "xlm-roberta")
# Fields that change no weight's name or shape.
_NOT_STRUCTURAL = re.compile("token_id|drop|initializer|use_cache|position_emb|rope|_act|window|_eps")


def refuse_unserved_values(config: Any) -> None:
    """`config` is that of the text model."""
    served = _served_activations(config) | _SERVED.get(config.model_type, {}) | _served_layers(config)
    for name, values in served.items():
        value = getattr(config, name, values[0])
        if value not in values:
            raise UnsupportedModelError(
                f"This checkpoint has {name}={value!r}, with which mlx-lm's {config.model_type} model gives "
                f"other tokens than the original. It is served with {' or '.join(map(repr, values))}."
            )
    _refuse_impossible_routing(config)
    if config.model_type == "gemma2" and not (
        config.attn_logit_softcapping and config.final_logit_softcapping
    ):
        raise UnsupportedModelError(
            "mlx-lm's gemma2 needs attn_logit_softcapping and final_logit_softcapping."
        )


def _refuse_impossible_routing(config: Any) -> None:
    """Where the chosen groups cannot supply a token's experts, each library makes up the rest differently."""
    groups, chosen = getattr(config, "n_group", None), getattr(config, "topk_group", None)
    if not groups or not chosen:
        return
    if chosen > groups:
        raise UnsupportedModelError(f"This checkpoint's topk_group, {chosen}, is more than its n_group.")
    experts = getattr(config, "n_routed_experts", None) or getattr(config, "num_experts", None)
    wanted = getattr(config, "num_experts_per_tok", None)
    if experts and wanted and wanted > chosen * experts // groups:
        raise UnsupportedModelError(
            f"This checkpoint's num_experts_per_tok, {wanted}, is more than its topk_group groups hold."
        )


def _served_activations(config: Any) -> dict[str, tuple[object, ...]]:
    """mlx-lm builds in the activation that is the family's default."""
    if config.model_type in _ANY_ACTIVATION:
        return {}
    declared = declared_fields(config)
    served: dict[str, tuple[object, ...]] = {}
    for name in declared.keys() & _ACTIVATION_FIELDS:
        default = declared[name]
        alike = [other for other, function in ACTIVATIONS.items() if function is ACTIVATIONS.get(default)]
        served[name] = tuple(ACTIVATIONS if config.model_type in PLAIN_MLPS else alike or [default])
    if modeling_code(config) is None and getattr(config, "hidden_act", None) in ACT2CLS:
        # All the families that transformers lacks are gated by SiLU.
        served["hidden_act"] = ("silu", "swish")
    return served


def _served_layers(config: Any) -> dict[str, tuple[object, ...]]:
    """mlx-lm's Llama 4 has RoPE and chunks in three layers of every four, whatever the lists say."""
    if config.model_type != "llama4_text":
        return {}
    has_rope = [int((index + 1) % 4 != 0) for index in range(config.num_hidden_layers)]
    kinds = ["chunked_attention" if rope else "full_attention" for rope in has_rope]
    return {"no_rope_layers": (has_rope,), "layer_types": (kinds,)}


def unread_fields(fields: dict[str, Any], config: Any) -> list[str]:
    """The likely causes when a checkpoint does not load: unusual values that mlx-lm has no argument for."""
    try:
        _, arguments = _get_classes(fields)
    except ValueError:
        return []
    if "text_config" in fields:
        return []  # each of these families reads its text model's fields in its own way
    unread = fields.keys() - {field.name for field in dataclasses.fields(arguments)}
    defaults = {"head_dim": None} | declared_fields(config)
    names = [name for name in defaults if name in unread and not _NOT_STRUCTURAL.search(name)]
    unusual = [name for name in names if isinstance(fields[name], int) and fields[name] != defaults[name]]
    return [f"{name}={fields[name]!r}" for name in unusual]
