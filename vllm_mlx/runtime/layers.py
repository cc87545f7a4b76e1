"""What a model's layers keep between passes: keys and values for each token, or a recurrent state."""

import math
from dataclasses import dataclass

import mlx.core as mx

from vllm_mlx.runtime.cache import Arrays, LayerCache, Positions


@dataclass(frozen=True)
class LayerShape:
    """An attention layer. With a `window`, a token sees that many tokens, itself included."""

    heads: int
    key_size: int
    value_size: int
    dtype: mx.Dtype
    window: int | None = None

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.size

    @property
    def working_bytes_per_token(self) -> int:
        """What a token's keys and values take while a prefill attends to them."""
        return self.bytes_per_token

    @property
    def compute_dtype(self) -> mx.Dtype:
        return self.dtype

    def zeros(self, rows: int, columns: int) -> Arrays:
        return (
            mx.zeros((rows, self.heads, columns, self.key_size), self.dtype),
            mx.zeros((rows, self.heads, columns, self.value_size), self.dtype),
        )

    def unpack(self, stored: Arrays) -> Arrays:
        """Dense rows from keys and values as the pool stores them."""
        return stored

    def pack(self, arrays: Arrays) -> Arrays:
        """Keys and values as the pool stores them, from dense rows."""
        return arrays

    def cache(self, arrays: Arrays, positions: Positions) -> LayerCache:
        return LayerCache(arrays, positions)


@dataclass(frozen=True)
class StateArray:
    """One row's part of an array in a recurrent state."""

    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True)
class StateShape:
    """A recurrent layer. Its state has the same size after any number of tokens, and cannot be rewound."""

    arrays: tuple[StateArray, ...]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


Layer = LayerShape | StateShape
