"""Keys and values in 8 bits, in the format of mlx-lm's `QuantizedKVCache`.

Each group of channels has a byte of code for each channel, a scale and a bias. Dense rows keep those three
apart, as MLX's kernels read them, with the values' rows after the keys' if their sizes allow: one operation
then serves both. The pool holds a token's three as one run of words, so to the pool and the scheduler a
quantized layer is only a narrower one.
"""

from collections.abc import Sequence as Seq
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from vllm_mlx.runtime.cache import FEW_TOKENS, Arrays, LayerCache, Positions
from vllm_mlx.runtime.layers import Layer, LayerShape
from vllm_mlx.runtime.loading import UnsupportedModelError

BITS = 8
CODES_PER_WORD = 32 // BITS
GROUP_SIZES = (64, 32)  # the first that divides a layer's head sizes


@dataclass(frozen=True, kw_only=True)
class QuantizedShape(LayerShape):
    """The quantized form of `source`. Its own sizes count the 32-bit words that the pool stores."""

    source: LayerShape
    group_size: int
    reads_codes: bool  # whether the model's attention takes codes, scales and biases

    @property
    def working_bytes_per_token(self) -> int:
        return self.bytes_per_token + self.source.bytes_per_token

    @property
    def compute_dtype(self) -> mx.Dtype:
        return self.source.dtype

    @property
    def is_joint(self) -> bool:
        """Whether keys and values share their dense arrays."""
        return self.key_size == self.value_size

    def join(self, keys: mx.array, values: mx.array) -> Arrays:
        return (mx.concatenate([keys, values]),) if self.is_joint else (keys, values)

    def part(self, arrays: Seq[mx.array]) -> Arrays:
        """The keys and the values, from what `join` gave."""
        return tuple(mx.split(arrays[0], 2) if self.is_joint else arrays)

    def zeros(self, rows: int, columns: int) -> Arrays:
        return self.unpack(super().zeros(rows, columns))

    def unpack(self, stored: Arrays) -> Arrays:
        parts: list[mx.array] = []
        for words, size in zip(
            self.join(*stored), (self.source.key_size, self.source.value_size), strict=False
        ):
            codes, rest = mx.split(words, [size // CODES_PER_WORD], axis=3)
            parts += codes, *mx.split(rest.view(self.source.dtype), 2, axis=3)
        return tuple(map(mx.contiguous, parts))

    def pack(self, arrays: Arrays) -> Arrays:
        words = [
            mx.concatenate([codes, mx.concatenate([scales, biases], axis=3).view(mx.uint32)], axis=3)
            for codes, scales, biases in _triples(arrays)
        ]
        return self.part(words)

    def cache(self, arrays: Arrays, positions: Positions) -> LayerCache:
        return QuantizedCache(arrays, positions, self)


class QuantizedCache(LayerCache):
    arrays: Arrays = ()  # codes, scales and biases: of keys and values together, or of each in turn

    def __init__(self, arrays: Arrays, positions: Positions, shape: QuantizedShape) -> None:
        super().__init__(arrays, positions)
        self._shape = shape
        self.group_size = shape.group_size
        # Attention on codes is never fused, so a prefill dequantizes instead.
        if shape.reads_codes and positions.tokens <= FEW_TOKENS:
            self.bits = BITS  # the attribute by which mlx-lm chooses its quantized attention

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        joined = self._shape.join(keys, values)
        new = [part for array in joined for part in mx.quantize(array, self.group_size, BITS)]
        self.arrays = tuple(map(self._put, self.arrays, new))
        self._finish_update()
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if hasattr(self, "bits"):
            codes, scales, biases = (self._seen(self.arrays[kind::3]) for kind in range(3))
            keys, values = zip(codes, scales, biases, strict=True)
            return keys, values
        # Whole rows: MLX would copy each slice first.
        plain = [mx.dequantize(*triple, self.group_size, BITS) for triple in _triples(self.arrays)]
        plain_keys, plain_values = self._seen(plain)
        return plain_keys, plain_values

    def _seen(self, arrays: Seq[mx.array]) -> Arrays:
        seen = self._positions.seen
        if seen.stop - seen.start < arrays[0].shape[2]:
            arrays = [rows[:, :, seen] for rows in arrays]
        return self._shape.part(arrays)


def _triples(arrays: Arrays) -> list[tuple[mx.array, mx.array, mx.array]]:
    return list(zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True))


def quantize_layers(layers: Seq[Layer], reads_codes: bool) -> tuple[Layer, ...]:
    """The same layers with their keys and values quantized. A recurrent state stays as it is."""
    if not any(isinstance(layer, LayerShape) for layer in layers):
        raise UnsupportedModelError("This model has no KV cache to quantize. Leave out --kv-cache-dtype.")
    return tuple(
        _quantize(layer, reads_codes) if isinstance(layer, LayerShape) else layer for layer in layers
    )


def _quantize(layer: LayerShape, reads_codes: bool) -> QuantizedShape:
    sizes = layer.key_size, layer.value_size
    group_size = next((group for group in GROUP_SIZES if not any(size % group for size in sizes)), None)
    if group_size is None:
        raise UnsupportedModelError(
            f"A quantized KV cache needs head sizes that are multiples of {min(GROUP_SIZES)}, and this "
            f"model has keys of {layer.key_size} and values of {layer.value_size}. "
            "Leave out --kv-cache-dtype."
        )
    key_words, value_words = (
        (size + 2 * layer.dtype.size * size // group_size) // CODES_PER_WORD for size in sizes
    )
    return QuantizedShape(
        layer.heads,
        key_words,
        value_words,
        mx.uint32,
        layer.window,
        source=layer,
        group_size=group_size,
        reads_codes=reads_codes,
    )
