"""The attention cache that mlx-lm's models see: dense keys and values, with a row for each sequence."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

# An attention layer's dense rows. Each array is ordered by row, head, token and channel.
Arrays = tuple[mx.array, ...]
# A decoding step with its draft. Beyond that, the scores of all heads would take too much memory.
FEW_TOKENS = 16


@dataclass(frozen=True)
class Positions:
    """Where one pass writes and reads. Rows share an int `start` and `column`, or have one each."""

    start: int | mx.array  # the position of the first new token in its sequence
    column: int | mx.array  # and in its row, which leaves out what is before a window
    tokens: int
    seen: slice  # the columns that attention gets
    window: int | None
    derived: dict[Hashable, tuple[mx.array, mx.array]] = field(default_factory=dict, compare=False)
    masks: dict[Hashable, mx.array | str | None] = field(default_factory=dict, compare=False)

    @cached_property
    def columns(self) -> mx.array:
        # mx.array() of an array would be a copy, and a kernel.
        first = (mx.array(self.column) if isinstance(self.column, int) else self.column).reshape(-1, 1, 1, 1)
        return first if self.tokens == 1 else first + mx.arange(self.tokens)[:, None]

    @cached_property
    def after(self) -> int | mx.array:
        return self.start + self.tokens

    def mask(self, window: int | None, as_array: bool) -> mx.array | str | None:
        """Made once, though each layer may ask."""
        if (window, as_array) not in self.masks:
            self.masks[window, as_array] = self._make_mask(window, as_array)
        return self.masks[window, as_array]

    def _make_mask(self, window: int | None, as_array: bool) -> mx.array | str | None:
        if isinstance(self.column, int) and self.column + self.tokens == self.seen.stop:
            earlier = self.column - self.seen.start
            if window is not None and earlier + self.tokens <= window:
                window = None
            if window is not None or (as_array and self.tokens > 1):
                mask: mx.array = create_causal_mask(self.tokens, earlier, window)
                return mask
            # No array: MLX's fastest attention kernels take none.
            return "causal" if self.tokens > 1 else None
        seen = mx.arange(self.seen.start, self.seen.stop)
        causal = self.columns >= seen
        return causal if window is None else causal & (self.columns - window < seen)


class LayerCache:
    """One layer's cache for one pass, with the methods that mlx-lm's own caches have."""

    # Llama 4 masks its chunks itself, from this position on.
    start_position = 0

    # Given the updated rows, it returns arrays to compute before attention reads them.
    on_update: Callable[[Arrays], list[mx.array]] | None = None

    def __init__(self, arrays: Arrays, positions: Positions) -> None:
        self.arrays = arrays
        self.offset = positions.start
        self._positions = positions

    @property
    def arrays(self) -> Arrays:
        return self.keys, self.values

    @arrays.setter
    def arrays(self, arrays: Arrays) -> None:
        self.keys, self.values = arrays  # some models use these names

    def make_mask(
        self, tokens: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        return self._positions.mask(window_size or self._positions.window, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self.keys, self.values = self._put(self.keys, keys), self._put(self.values, values)
        self._finish_update()
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        seen = self._positions.seen
        if seen.stop - seen.start == self.keys.shape[2]:
            return self.keys, self.values
        return self.keys[:, :, seen], self.values[:, :, seen]

    def maybe_trim_front(self) -> None:
        """Chunked attention keeps its whole context here."""

    def once_a_pass(self, source: mx.array, key: Hashable, derive: Callable[[], mx.array]) -> mx.array:
        """What `derive` makes of `source`, shared by all the layers that ask with this key."""
        derived, key = self._positions.derived, (id(source), key)
        if key not in derived:
            derived[key] = source, derive()  # held, so that its id stays its own
        return derived[key][1]

    def _finish_update(self) -> None:
        if self.on_update:
            self.arrays = tuple(mx.depends(list(self.arrays), self.on_update(self.arrays)))
        self.offset = self._positions.after

    def _put(self, rows: mx.array, new: mx.array) -> mx.array:
        column = self._positions.column
        if isinstance(column, int):
            rows[:, :, column : column + self._positions.tokens] = new
            return rows
        columns, shape = self._positions.columns, new.shape

        def places() -> mx.array:
            # A quantized cache has two rows for each sequence.
            return mx.broadcast_to(mx.concatenate([columns] * (len(new) // len(columns))), shape)

        return mx.put_along_axis(rows, self.once_a_pass(columns, shape, places), new, axis=2)
