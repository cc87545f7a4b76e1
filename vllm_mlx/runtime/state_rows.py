"""The recurrent state of some sequences, out of the pool.

Entry i of a block table holds the state after the last token that was computed in block i.
"""

from collections.abc import Iterator
from collections.abc import Sequence as Seq
from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from vllm_mlx.runtime.layers import StateArray, StateShape
from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool, Change, Indices
from vllm_mlx.runtime.sequence import Span

States = list[list[mx.array]]  # by layer, then by the model's own index
Entry = tuple[int, int | None]  # a row, and an index into its block tables if there is one


class StateRows:
    """mlx-lm's own cache of arrays, with a row for each sequence. Rows are never padded."""

    def __init__(self, pool: BlockPool, layers: Seq[int], spans: Seq[Span]) -> None:
        self._pool = pool
        self._shapes = {index: cast(StateShape, pool.layout.layers[index]) for index in layers}
        self._spans = spans
        self._computed = 0
        self._checkpoints: list[tuple[list[Entry], States]] = []
        self._states: States | None = self._read() if any(span.start for span in spans) else None

    def open(self, tokens: int) -> list[Any]:
        if self._computed:
            self._keep_checkpoints()
        self._computed += tokens
        caches = [ArraysCache(len(shape.arrays)) for shape in self._shapes.values()]
        for cache, arrays in zip(caches, self._states or (), strict=False):
            cache.cache = arrays
        return caches

    def close(self, caches: Seq[Any]) -> None:
        self._states = [cache.cache for cache in caches]

    def move_to(self, starts: Seq[int]) -> None:
        raise ValueError("A recurrent state cannot be rewound.")

    def changes(self, spans: Seq[Span]) -> list[Change]:
        last = [
            (row, self._entry(max(span.end, span.step.stop)) if span.advances_state else None)
            for row, span in enumerate(spans)
        ]
        saved = [*self._checkpoints, (last, cast(States, self._states))]
        self._checkpoints, self._states = [], None
        return [change for entries, states in saved for change in self._to_pool(entries, states)]

    def _entry(self, tokens: int) -> int | None:
        return (tokens - 1) // self._pool.layout.block_size if tokens else None

    def _keep_checkpoints(self) -> None:
        """Copy the state of rows that stand at the end of a block: a later prefix hit may start from it."""
        ends = [span.start + self._computed for span in self._spans]
        size = self._pool.layout.block_size
        if entries := [(row, self._entry(end)) for row, end in enumerate(ends) if end % size == 0]:
            rows = mx.array([row for row, _ in entries])
            states = [[array[rows] for array in arrays] for arrays in cast(States, self._states)]
            # Unevaluated, the copies would hold on to every row's state.
            mx.async_eval(states)
            self._checkpoints.append((entries, states))

    def _read(self) -> States:
        # Between the passes of one step, the state waits in the entry of that step's end.
        entries = [
            (row, self._entry(span.start if span.start == span.step.start else span.step.stop))
            for row, span in enumerate(self._spans)
        ]
        states: States = []
        for index in self._shapes:
            slab = self._pool.layout.places[index].slab
            states.append([])
            for array, cells in self._cells(index, self._blocks(index, entries)):
                flat = self._pool.read(slab, mx.array(cells), array.dtype).reshape(len(entries), -1)
                states[-1].append(flat[:, : array.nbytes // array.dtype.size].reshape(-1, *array.shape))
        return states

    def _to_pool(self, entries: list[Entry], states: States) -> Iterator[Change]:
        layout = self._pool.layout
        for index, arrays in zip(self._shapes, states, strict=True):
            blocks = self._blocks(index, entries)
            (owned,) = np.nonzero(blocks != NULL_BLOCK)
            if not owned.size:
                continue
            for state, (array, cells) in zip(arrays, self._cells(index, blocks[owned]), strict=True):
                flat = state.astype(array.dtype).reshape(len(entries), -1)
                if owned.size < len(entries):
                    flat = flat[mx.array(owned)]
                if padding := -array.nbytes % layout.cell_bytes // array.dtype.size:
                    flat = mx.pad(flat, [(0, 0), (0, padding)])
                yield Change(layout.places[index].slab, cells.ravel(), self._pool.as_cells(flat))

    def _blocks(self, index: int, entries: list[Entry]) -> Indices:
        group = self._pool.layout.places[index].group
        tables = [(self._spans[row].block_tables[group], entry) for row, entry in entries]
        return np.array([NULL_BLOCK if entry is None else table[entry] for table, entry in tables], np.int32)

    def _cells(self, index: int, blocks: Indices) -> Iterator[tuple[StateArray, Indices]]:
        """Each of a layer's arrays, with its cells in each of these blocks."""
        layout = self._pool.layout
        place = layout.places[index]
        first = blocks[:, None] * layout.slab_cells[place.slab] + place.offset
        for array in self._shapes[index].arrays:
            count = layout.cells(array.nbytes)
            yield array, (first + np.arange(count)).astype(np.int32)
            first = first + count
