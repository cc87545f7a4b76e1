"""The cache that mlx-lm's models see: dense keys and values, each row starting at column 0."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

KeysValues = tuple[mx.array, mx.array]


@dataclass(frozen=True)
class LayerShape:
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
class Positions:
    """Where one pass writes. Rows share an int `start`, or have one each and then add a single token."""

    start: int | mx.array
    end: int  # attention sees the columns before this one

    @cached_property
    def columns(self) -> mx.array:
        return mx.array(self.start).reshape(-1, 1, 1, 1)

    @cached_property
    def after(self) -> int | mx.array:
        return self.end if isinstance(self.start, int) else self.start + 1

    def mask(self, tokens: int, window: int | None, as_array: bool) -> mx.array | str | None:
        if isinstance(self.start, int):
            if window is not None and self.end <= window:
                window = None
            if window is not None or (as_array and tokens > 1):
                mask: mx.array = create_causal_mask(tokens, self.start, window)
                return mask
            # No array: MLX's fastest attention kernels take none.
            return "causal" if tokens > 1 else None
        age = self.columns - mx.arange(self.end)
        return age >= 0 if window is None else (age >= 0) & (age < window)


class LayerCache:
    """One layer's cache for one pass, with the methods that mlx-lm's own caches have."""

    def __init__(self, arrays: KeysValues, positions: Positions, window: int | None) -> None:
        self.keys, self.values = arrays
        self.offset = positions.start
        self._positions = positions
        self._window = window

    def make_mask(
        self, tokens: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        return self._positions.mask(tokens, window_size or self._window, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysValues:
        positions = self._positions
        start, end = positions.start, positions.end
        if isinstance(start, int):
            self.keys[:, :, start:end] = keys
            self.values[:, :, start:end] = values
        else:
            self.keys = mx.put_along_axis(self.keys, positions.columns, keys, axis=2)
            self.values = mx.put_along_axis(self.values, positions.columns, values, axis=2)
        self.offset = positions.after
        if end == self.keys.shape[2]:
            return self.keys, self.values
        return self.keys[:, :, :end], self.values[:, :, :end]
