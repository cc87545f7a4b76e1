"""What a model's layers keep between passes: keys and values for each token, or a recurrent state."""

import math
from dataclasses import dataclass

import mlx.core as mx

KeysValues = tuple[mx.array, mx.array]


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

    def zeros(self, rows: int, columns: int) -> KeysValues:
        return (
            mx.zeros((rows, self.heads, columns, self.key_size), self.dtype),
            mx.zeros((rows, self.heads, columns, self.value_size), self.dtype),
        )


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
