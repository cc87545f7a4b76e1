"""The two ways to run the model on the pool: streaming through it, or on rows that stay dense."""

from collections.abc import Callable
from collections.abc import Sequence as Seq
from dataclasses import replace
from typing import Any

import mlx.core as mx

from vllm_mlx.runtime.cache import KeysValues, LayerCache, Positions
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.pool import BlockPool, Span, Transfer

# Masked rows are read in multiples of this, which keeps matrix shapes aligned and mostly unchanged.
MASKED_COLUMNS = 64


def _positions(spans: Seq[Span]) -> Positions:
    starts = [span.start for span in spans]
    return Positions(
        starts[0] if len(set(starts)) == 1 else mx.array(starts), max(span.end for span in spans)
    )


class _StreamedLayer(LayerCache):
    """Keeps only the blocks that changed, so that a pass holds about one layer's dense rows at a time."""

    changed: KeysValues

    def __init__(self, arrays: KeysValues, positions: Positions, window: int | None, transfer: Transfer):
        super().__init__(arrays, positions, window)
        self._transfer = transfer

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysValues:
        fetched = super().update_and_fetch(keys, values)
        self.changed = self._transfer.extract(self.keys, self.values)
        del self.keys, self.values
        # Left to itself MLX would extract last, and hold every layer's rows until then.
        keys, values = mx.depends(list(fetched), list(self.changed))
        return keys, values


def stream(
    model: ServedModel,
    pool: BlockPool,
    spans: Seq[Span],
    tokens: mx.array,
    keep: Callable[[mx.array], Any] = lambda logits: None,
) -> Any:
    """One pass from the pool and back into it. Of the logits, only what `keep` returns is computed."""
    positions = _positions(spans)
    columns = pool.blocks_for(positions.end) * pool.block_size
    transfer = Transfer(pool, spans, columns)
    caches = [
        _StreamedLayer(arrays, positions, layer.window, transfer)
        for layer, arrays in zip(model.layers, pool.read(spans, columns), strict=True)
    ]
    kept = keep(model.module(tokens, cache=caches))
    changed = [cache.changed for cache in caches]
    mx.async_eval(kept, changed)
    pool.write(transfer, changed)
    return kept


class DenseRows:
    """Decoding rows that stay out of the pool between steps, so that a step gathers nothing."""

    def __init__(self, model: ServedModel, pool: BlockPool, spans: Seq[Span], columns: int) -> None:
        self._model = model
        self._pool = pool
        self._spans = spans
        self._columns = columns
        self._arrays = pool.read(spans, columns)
        first = _positions(spans)
        self._start, self._end = first.start, first.end
        self._steps = 0

    @property
    def full(self) -> bool:
        return self._end > self._columns

    def step(self, tokens: mx.array) -> mx.array:
        """Add a token to each row, and return the logits of the next."""
        end = self._end
        if not isinstance(self._start, int):
            end = min(end + -end % MASKED_COLUMNS, self._columns)
        positions = Positions(self._start, end)
        caches = [
            LayerCache(arrays, positions, layer.window)
            for layer, arrays in zip(self._model.layers, self._arrays, strict=True)
        ]
        logits: mx.array = self._model.module(tokens[:, None], cache=caches)
        self._arrays = [(cache.keys, cache.values) for cache in caches]
        self._start = positions.after
        self._end += 1
        self._steps += 1
        return logits.squeeze(1)

    def write_back(self) -> None:
        spans = [replace(span, end=span.start + self._steps) for span in self._spans]
        transfer = Transfer(self._pool, spans, self._columns)
        changed = [transfer.extract(*arrays) for arrays in self._arrays]
        self._arrays = []
        self._pool.write(transfer, changed)
