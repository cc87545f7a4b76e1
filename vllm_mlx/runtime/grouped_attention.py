"""Masked one-token attention that reads each key once, for back ends with no kernel of their own for it.

Off Metal, MLX answers a masked decoding step with a product for each query head, and so reads a key once for
every head that shares it. Treating those heads as the rows of one product gives the same result.
"""

import sys
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention as stock_attention

from vllm_mlx.runtime.cache import LayerCache


def install(module: Any) -> None:
    """Route the model's attention calls through here. With any cache but ours they go on to mlx-lm."""
    if mx.metal.is_available():
        return
    for name in {type(layer).__module__ for layer in module.modules()}:
        names = vars(sys.modules[name]) if name in sys.modules else {}
        if names.get("scaled_dot_product_attention") is stock_attention:
            names["scaled_dot_product_attention"] = _attention


def _attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: object,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> Any:
    if not (isinstance(mask, mx.array) and isinstance(cache, LayerCache)):
        return stock_attention(queries, keys, values, cache, scale, mask, sinks)
    rows, heads, tokens, size = queries.shape
    same_for_all_heads = mask.dtype == mx.bool_ and mask.size == rows * keys.shape[2]
    if tokens > 1 or sinks is not None or not same_for_all_heads:
        return stock_attention(queries, keys, values, cache, scale, mask, sinks)
    scores = (queries * scale).reshape(rows, keys.shape[1], -1, size) @ keys.swapaxes(2, 3)
    weights = mx.softmax(mx.where(mask, scores, float("-inf")), axis=-1, precise=True)
    return (weights @ values).reshape(rows, heads, 1, -1)
