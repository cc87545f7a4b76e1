"""Changes that suit mlx-lm's models to a device. None alters a result. A Mac's GPU gets only the joints."""

import functools
import logging
import sys
from typing import Any

import mlx.core as mx
from mlx.nn.layers.distributed import QuantizedAllToShardedLinear, QuantizedShardedToAllLinear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models.base import scaled_dot_product_attention as stock_attention

from vllm_mlx.runtime import fusion
from vllm_mlx.runtime.cache import FEW_TOKENS, LayerCache

# vLLM sets up handlers only under its own name.
logger = logging.getLogger(f"vllm.{__name__}")

_PRODUCT_METHODS: dict[type, str] = {
    QuantizedLinear: "__call__",
    QuantizedAllToShardedLinear: "__call__",
    QuantizedShardedToAllLinear: "__call__",
    QuantizedEmbedding: "as_linear",
}


def apply(module: Any) -> None:
    joints = fusion.fuse(module)
    if joints:
        logger.info("Joined %d sets of layers that take the same input: each is one product.", len(joints))
    if not mx.metal.is_available():
        group_attention_heads(module)
    if mx.cuda.is_available():
        flatten_quantized_products(module, *(layer for joint in joints for layer in joint.layers))


def widen_experts(module: Any) -> None:
    """Keep unquantized experts in float32, the only type in which MLX multiplies by them on a CPU."""
    # mlx-lm and mlx-vlm each have a class of this name.
    experts = [layer for layer in module.modules() if type(layer).__name__ == "SwitchLinear"]
    narrow = [layer for layer in experts if layer.weight.dtype != mx.float32]
    for layer in narrow:
        stock: type = type(layer)
        layer.__class__, layer.weight = _keeping_type(stock), layer.weight.astype(mx.float32)
    if narrow:
        logger.info("Widened %d layers of experts to float32, as MLX needs on a CPU.", len(narrow))


@functools.cache
def _keeping_type(stock: Any) -> type:
    def call(layer: Any, x: mx.array, *args: Any, **named: Any) -> Any:
        return stock.__call__(layer, x, *args, **named).astype(x.dtype)

    return type(stock.__name__, (stock,), {"__call__": call})


def group_attention_heads(module: Any) -> None:
    """Make masked decoding read each key once. With any cache but ours, nothing changes.

    Off Metal, MLX runs a product for each query head, and so reads a key once for every head that shares it.
    Treating those heads as the rows of one product gives the same result.
    """
    for name in {type(layer).__module__ for layer in module.modules()}:
        names = vars(sys.modules[name]) if name in sys.modules else {}
        if names.get("scaled_dot_product_attention") is stock_attention:
            names["scaled_dot_product_attention"] = _attention
            logger.info("Patched %s: masked attention reads each key once.", name)


def flatten_quantized_products(*modules: Any) -> None:
    """Make quantized layers read their weights once for a whole batch.

    On CUDA, MLX takes an input of shape (rows, tokens, size) for one product a row, each with its own reading
    of the weights. The same numbers as (rows * tokens, size) are one product.
    """
    layers = [layer for module in modules for layer in module.modules() if type(layer) in _PRODUCT_METHODS]
    for layer in layers:
        stock: type = type(layer)
        layer.__class__ = _flattening(stock)
    if layers:
        logger.info("Patched %d quantized layers: a batch is one product.", len(layers))


@functools.cache
def _flattening(stock: type) -> type:
    name = _PRODUCT_METHODS[stock]
    stock_product = getattr(stock, name)

    def product(layer: Any, x: mx.array) -> Any:
        if x.ndim < 3 or x.shape[0] == 1:
            return stock_product(layer, x)
        return stock_product(layer, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    return type(stock.__name__, (stock,), {name: product})


def _attention(
    queries: mx.array,
    keys: mx.array | tuple[mx.array, ...],
    values: mx.array,
    cache: object,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> Any:
    if not (isinstance(mask, mx.array) and isinstance(keys, mx.array) and isinstance(cache, LayerCache)):
        return stock_attention(queries, keys, values, cache, scale, mask, sinks)
    rows, heads, tokens, size = queries.shape
    same_for_all_heads = mask.dtype == mx.bool_ and mask.shape[1:] == (1, tokens, keys.shape[2])
    if tokens > FEW_TOKENS or sinks is not None or not same_for_all_heads:
        return stock_attention(queries, keys, values, cache, scale, mask, sinks)
    grouped = queries.reshape(rows, keys.shape[1], -1, size)

    def bias() -> mx.array:
        added = mx.where(mask, mx.array(0, queries.dtype), float("-inf"))
        whole = mx.contiguous(mx.broadcast_to(added, (rows, heads, tokens, keys.shape[2])))
        return whole.reshape(*grouped.shape[:3], -1)

    added = cache.once_a_pass(mask, (heads, keys.shape[1], queries.dtype), bias)
    scores = mx.addmm(added, grouped, keys.swapaxes(2, 3), alpha=scale)
    return (mx.softmax(scores, axis=-1, precise=True) @ values).reshape(rows, heads, tokens, -1)
