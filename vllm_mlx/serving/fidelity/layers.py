"""Corrections for fields that a family of mlx-lm ignores or misreads.

None depends on how weights are stored, so each holds for a checkpoint that mlx-lm converted or quantized.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.layers import activations
from mlx.nn.layers.containers import Sequential

# By transformers' names.
ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    **dict.fromkeys(("silu", "swish"), activations.silu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), activations.gelu_approx),
    "gelu": activations.gelu,
    "relu": activations.relu,
    "relu2": activations.relu2,
}
_GATED = ("gate_proj", "down_proj")
# The families whose activation can be replaced: mlx-lm's own, and the layers before and after it.
PLAIN_MLPS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), ("silu", _GATED)),
    **dict.fromkeys(("starcoder2", "gpt_bigcode"), ("gelu", ("c_fc", "c_proj"))),
    "gemma": ("gelu", _GATED),
    "gpt_neox": ("gelu_new", ("dense_h_to_4h", "dense_4h_to_h")),
}


def correct_layers(module: Any, model_type: str, config: Any) -> None:
    """`config` is that of the text model, and `model_type` that of the whole."""
    if config.model_type in PLAIN_MLPS:
        _replace_activation(module, config)
    if (getattr(config, "n_group", None) or 1) > 1:
        _keep_to_chosen_groups(module)
    if model_type in _CORRECTIONS:
        _CORRECTIONS[model_type](module, config)


def replace_call(layer: Any, call: Callable[..., Any]) -> None:
    stock: type = type(layer)
    layer.__class__ = type(stock.__name__, (stock,), {"__call__": call, "__module__": stock.__module__})


def _change_output(layer: Any, change: Callable[[mx.array], mx.array]) -> None:
    stock_call = type(layer).__call__
    replace_call(layer, lambda *args, **named: change(stock_call(*args, **named)))


def _replace_activation(module: Any, config: Any) -> None:
    built_in, (first, last) = PLAIN_MLPS[config.model_type]
    name = config.activation_function if config.model_type == "gpt_bigcode" else config.hidden_act
    activation = ACTIVATIONS[name]

    def call(mlp: Any, x: mx.array) -> Any:
        hidden = activation(mlp[first](x))
        return mlp[last](hidden * mlp.up_proj(x) if "up_proj" in mlp else hidden)

    if activation is not ACTIVATIONS[built_in]:
        for layer in module.layers:
            replace_call(layer.mlp, call)


def _keep_to_chosen_groups(module: Any) -> None:
    """mlx-lm's routers score the other groups' experts as 0, which beats a negative score.

    Raising every bias alike leaves no score negative, and changes no order.
    """
    for router in module.modules():
        if "e_score_correction_bias" in router:
            bias = router.e_score_correction_bias.astype(mx.float32)
            router.e_score_correction_bias = bias - mx.minimum(bias.min(), 0)


def _falcon_h1(module: Any, config: Any) -> None:
    """mlx-lm folds the other multipliers into the weights. With no biases, these two can act later."""
    for layer in module.layers:
        layer.self_attn.scale *= config.key_multiplier
        layer.mamba.time_step_limit = tuple(config.time_step_limit)
        if config.attention_in_multiplier != 1:
            # The values' share of it.
            _change_output(layer.self_attn, lambda output: output * config.attention_in_multiplier)


def _gemma3(module: Any, config: Any) -> None:
    """mlx-lm rounds the embeddings' scale to bfloat16, and transformers to the model's type."""
    scale = mx.array(config.hidden_size**0.5)
    for name, embedding in module.named_modules():
        if name.endswith("embed_tokens"):
            dtype = embedding(mx.array([0])).dtype
            ratio = (scale.astype(dtype).astype(mx.float32) / scale.astype(mx.bfloat16)).item()
            if ratio != 1:
                _change_output(embedding, partial(mx.multiply, ratio))


def _gemma3_text(module: Any, config: Any) -> None:
    """Beside an image encoder, transformers too leaves the logits uncapped."""
    _gemma3(module, config)
    cap = config.final_logit_softcapping
    if cap:
        _change_output(module, lambda logits: cap * mx.tanh(logits / cap))


def _gemma3n(module: Any, config: Any) -> None:
    """transformers clips these weights only in training."""
    for layer in module.layers:
        layer.altup.config.altup_coef_clip = None


def _latent_norms(module: Any, config: Any) -> None:
    """transformers gives these norms its default epsilon, whatever the configuration says."""
    for name, norm in module.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            norm.eps = 1e-6


def _minicpm(module: Any, config: Any) -> None:
    """mlx-lm scales the logits only if the output layer is not tied."""
    arguments = module.args
    if arguments.tie_word_embeddings:
        _change_output(module, lambda logits: logits * (arguments.dim_model_base / arguments.hidden_size))


def _olmoe(module: Any, config: Any) -> None:
    if config.clip_qkv is None:
        return
    clip = partial(mx.clip, a_min=-config.clip_qkv, a_max=config.clip_qkv)
    for layer in module.layers:
        for name in ("q_norm", "k_norm", "v_proj"):
            # The layer's path changes, so an adapter for it is refused, and never added after the clipping.
            layer.self_attn[name] = Sequential(layer.self_attn[name], clip)


def _qwen2_moe(module: Any, config: Any) -> None:
    def call(mixture: Any, x: mx.array) -> Any:
        logits = mixture.gate(x)
        chosen = mx.argpartition(-logits, mixture.top_k - 1, axis=-1)[..., : mixture.top_k]
        shares = mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1, precise=True)
        routed = (mixture.switch_mlp(x, chosen) * shares[..., None]).sum(axis=-2)
        return routed + mx.sigmoid(mixture.shared_expert_gate(x)) * mixture.shared_expert(x)

    if config.norm_topk_prob:
        for layer in module.layers:
            replace_call(layer.mlp, call)


def _mamba2(module: Any, config: Any) -> None:
    for layer in module.layers:
        layer.norm.eps = config.layer_norm_epsilon
        _normalize_in_groups(layer.mixer.norm, config.n_groups)


def _granite_hybrid(module: Any, config: Any) -> None:
    for layer in module.layers:
        if "mamba" in layer:
            _normalize_in_groups(layer.mamba.norm, config.mamba_n_groups)


def _normalize_in_groups(norm: Any, groups: int) -> None:
    def call(norm: Any, x: mx.array, gate: mx.array) -> Any:
        grouped = mx.unflatten(x * activations.silu(gate), -1, (groups, -1))
        return norm.weight * mx.fast.rms_norm(grouped, None, norm.eps).flatten(-2)

    if groups > 1:
        replace_call(norm, call)


_CORRECTIONS = {
    "falcon_h1": _falcon_h1,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "gemma3n": _gemma3n,
    "glm4_moe_lite": _latent_norms,
    "granitemoehybrid": _granite_hybrid,
    "longcat_flash": _latent_norms,
    "mamba2": _mamba2,
    "minicpm": _minicpm,
    "minicpm3": _minicpm,
    "olmoe": _olmoe,
    "qwen2_moe": _qwen2_moe,
}
