"""Corrections for weights that a family of mlx-lm drops, or knows under other names."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.utils import _get_classes

from vllm_mlx.runtime.loading import UnsupportedModelError
from vllm_mlx.serving.fidelity.layers import replace_call

Weights = dict[str, mx.array]
ROUTING_BIAS = "moe_statics.e_score_correction_bias"


def corrected_classes(config: dict[str, Any]) -> tuple[type, type]:
    """The classes of a config's model and of that model's arguments, for `load_weights`."""
    stock, arguments = _get_classes(config)
    if config["model_type"] not in _SANITIZERS:
        return stock, arguments

    class Model(stock):  # type: ignore[misc, valid-type]
        __module__ = stock.__module__

        def sanitize(self, weights: Weights) -> Weights:
            return _SANITIZERS[config["model_type"]](self, weights, super().sanitize)

    return Model, arguments


def _gpt2(model: Any, weights: Weights, stock: Callable[[Weights], Weights]) -> Weights:
    """mlx-lm knows only the names in OpenAI's own checkpoints, which lack a prefix."""
    return stock({name.removeprefix("transformer."): value for name, value in weights.items()})


def _gpt_oss(model: Any, weights: Weights, stock: Callable[[Weights], Weights]) -> Weights:
    """mlx-lm knows only the official checkpoints, whose experts are quantized and transposed."""
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    return stock(weights)


def _ernie_moe(model: Any, weights: Weights, stock: Callable[[Weights], Weights]) -> Weights:
    """mlx-lm drops the bias with which the router chooses experts."""
    kept = stock(weights)
    for index, layer in enumerate(model.layers):
        if "switch_mlp" in layer.mlp:
            prefix = f"model.layers.{index}.mlp"
            bias = weights.get(f"{prefix}.{ROUTING_BIAS}", weights.get(f"{prefix}.gate.{ROUTING_BIAS}"))
            if bias is None:
                raise UnsupportedModelError(
                    f"it lacks the experts' routing bias, {ROUTING_BIAS}, which mlx_lm.convert drops. "
                    "Serve the original checkpoint; --quantization mlx-4bit quantizes it as it loads."
                )
            replace_call(layer.mlp, _route_with_bias)
            # Not a parameter, so that it stays in float32.
            layer.mlp._routing_bias = bias.astype(mx.float32).flatten()
            mx.eval(layer.mlp._routing_bias)
    return kept


def _route_with_bias(mixture: Any, x: mx.array) -> Any:
    shares = mixture.gate_act(mixture.gate(x).astype(mx.float32))
    chosen = mx.argpartition(-(shares + mixture._routing_bias), mixture.k - 1, axis=-1)[..., : mixture.k]
    shares = mx.take_along_axis(shares, chosen, axis=-1)
    shares /= mx.maximum(shares.sum(axis=-1, keepdims=True), 1e-12)
    routed = (mixture.switch_mlp(x, chosen) * shares[..., None]).sum(axis=-2).astype(x.dtype)
    return routed if mixture.shared_experts is None else routed + mixture.shared_experts(x)


_SANITIZERS = {"gpt2": _gpt2, "gpt_oss": _gpt_oss, "ernie4_5_moe": _ernie_moe}
