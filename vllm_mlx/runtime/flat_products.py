"""Quantized layers that read their weights once for a whole batch.

On CUDA, MLX takes an input of shape (rows, tokens, size) for one product a row, each with its own reading of
the weights. The same numbers as (rows * tokens, size) are one product.
"""

import functools
from typing import Any

import mlx.core as mx
from mlx.nn.layers.distributed import QuantizedAllToShardedLinear, QuantizedShardedToAllLinear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear

_PRODUCT_METHODS: dict[type, str] = {
    QuantizedLinear: "__call__",
    QuantizedAllToShardedLinear: "__call__",
    QuantizedShardedToAllLinear: "__call__",
    QuantizedEmbedding: "as_linear",
}


def install(module: Any) -> None:
    for layer in module.modules():
        stock: type = type(layer)
        if stock in _PRODUCT_METHODS:
            layer.__class__ = _flattening(stock)


@functools.cache
def _flattening(stock: type) -> type:
    name = _PRODUCT_METHODS[stock]
    stock_product = getattr(stock, name)

    def product(layer: Any, x: mx.array) -> Any:
        if x.ndim < 3 or x.shape[0] == 1:
            return stock_product(layer, x)
        return stock_product(layer, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    return type(stock.__name__, (stock,), {name: product})
