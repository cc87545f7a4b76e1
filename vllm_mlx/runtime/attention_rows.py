"""The keys and values of some sequences, out of the pool."""

from collections.abc import Sequence as Seq
from functools import partial
from typing import cast

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime.cache import Arrays, LayerCache, Positions
from vllm_mlx.runtime.layers import LayerShape
from vllm_mlx.runtime.layout import round_up
from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool, Change, Indices
from vllm_mlx.runtime.sequence import Span
from vllm_mlx.runtime.thresholds import thresholds


class AttentionRows:
    """Dense rows for the layers that share a `window`. A row starts at the page where its window does.

    There is `room` for so many more tokens. With `streamed` they come in one pass, and each layer's rows are
    dropped as soon as attention has used them.
    """

    def __init__(
        self, pool: BlockPool, layers: Seq[int], spans: Seq[Span], room: int, streamed: bool
    ) -> None:
        self._pool = pool
        self._shapes = {index: cast(LayerShape, pool.layout.layers[index]) for index in layers}
        self._window = self._shapes[layers[0]].window
        self._spans = spans
        self._streamed = streamed
        self._unit = thresholds().masked_columns
        page = pool.layout.page_size
        self._origins = [self._first_seen(span.start) // page * page for span in spans]
        self.move_to([span.start for span in spans])
        self._width = round_up(self._last + room, page)
        self._arrays = self._read()
        self._changes: dict[int, list[Change]] = {}

    def move_to(self, starts: Seq[int]) -> None:
        """Let the next pass begin at these positions. What a row holds from there on is never read."""
        columns = [start - origin for start, origin in zip(starts, self._origins, strict=True)]
        self._first, self._last = min(columns), max(columns)
        self._start: int | mx.array = starts[0]
        self._column: int | mx.array = columns[0]
        if self._first != self._last or min(starts) != max(starts):
            self._start = mx.array(list(starts))
            self._column = mx.array(columns) if any(self._origins) else self._start

    def open(self, tokens: int) -> list[LayerCache]:
        first, end = self._first_seen(self._first), self._last + tokens
        if not isinstance(self._column, int) or (tokens > 1 and not self._streamed):
            first, end = first - first % self._unit, min(round_up(end, self._unit), self._width)
        positions = Positions(self._start, self._column, tokens, slice(first, end), self._window)
        self._positions = positions
        layers = zip(self._shapes.values(), self._arrays, strict=True)
        caches = [shape.cache(arrays, positions) for shape, arrays in layers]
        if self._streamed:
            extract = _Extractor(self._pool, self._spans, self._origins, self._width)
            for index, cache in zip(self._shapes, caches, strict=True):
                cache.on_update = partial(self._take_changes, extract, index)
        return caches

    def _take_changes(self, extract: "_Extractor", index: int, arrays: Arrays) -> list[mx.array]:
        """Take out the pages that changed. Left to itself MLX would do so last, and hold all layers."""
        self._changes[index] = extract(index, arrays)
        return [change.contents for change in self._changes[index]]

    def close(self, caches: Seq[LayerCache]) -> None:
        if self._streamed:
            self._arrays = []
            return
        self._arrays = [cache.arrays for cache in caches]
        positions = self._positions
        self._column = positions.after if self._column is self._start else self._column + positions.tokens
        self._start = positions.after
        self._first += positions.tokens
        self._last += positions.tokens

    def changes(self, spans: Seq[Span]) -> list[Change]:
        if self._streamed:
            return [change for index in self._shapes for change in self._changes[index]]
        extract = _Extractor(self._pool, spans, self._origins, self._width)
        layers, self._arrays = zip(self._shapes, self._arrays, strict=True), []
        return [change for index, arrays in layers for change in extract(index, arrays)]

    def _first_seen(self, position: int) -> int:
        return 0 if self._window is None else max(position - self._window + 1, 0)

    def _read(self) -> list[Arrays]:
        rows, layout = len(self._spans), self._pool.layout
        if not any(span.start for span in self._spans):
            return [shape.zeros(rows, self._width) for shape in self._shapes.values()]
        positions = np.add.outer(self._origins, np.arange(0, self._width, layout.page_size))
        filled = positions < np.array([span.start for span in self._spans])[:, None]
        row_of = np.broadcast_to(np.arange(rows, dtype=np.int32)[:, None], positions.shape)
        pages = _Pages(self._pool, self._spans, row_of[filled], positions[filled])
        indices: dict[object, list[mx.array]] = {}
        arrays = []
        for index, shape in self._shapes.items():
            key = pages.key(index)
            if key not in indices:
                indices[key] = []
                for cells in pages.cells(index):
                    table = np.full((*positions.shape, *cells.shape[1:]), NULL_BLOCK, np.int32)
                    table[filled] = cells
                    indices[key].append(mx.array(np.ascontiguousarray(table.swapaxes(1, 2))))
            keys, values = (
                self._pool.read(layout.places[index].slab, cells, shape.dtype).reshape(
                    rows, shape.heads, self._width, size
                )
                for cells, size in zip(indices[key], (shape.key_size, shape.value_size), strict=True)
            )
            arrays.append(shape.unpack((keys, values)))
        return arrays


class _Pages:
    """Some pages of some rows, each named by its row and the position of its first token.

    In a block, a layer has its keys and then its values, each ordered by head, token and channel.
    """

    def __init__(self, pool: BlockPool, spans: Seq[Span], rows: Indices, positions: Indices) -> None:
        self._layout = pool.layout
        self._spans = spans
        self._rows = rows
        self._entries, tokens = np.divmod(positions, pool.layout.block_size)
        self._page_in_block = tokens // pool.layout.page_size
        self._blocks: dict[int, Indices] = {}

    def key(self, index: int) -> object:
        """Equal for layers that use the same cells, each of its own slab."""
        place = self._layout.places[index]
        return place.group, place.offset, self._layout.slab_cells[place.slab], self._layout.layers[index]

    def blocks(self, index: int) -> Indices:
        group = self._layout.places[index].group
        if group not in self._blocks:
            tables = [span.block_tables[group] for span in self._spans]
            firsts = np.cumsum([0, *map(len, tables)])
            self._blocks[group] = np.concatenate(tables, dtype=np.int32)[firsts[self._rows] + self._entries]
        return self._blocks[group]

    def cells(self, index: int) -> list[Indices]:
        """The cells of a layer's keys and of its values, each by page, head and cell."""
        layout = self._layout
        place, shape = layout.places[index], cast(LayerShape, layout.layers[index])
        first = self.blocks(index) * layout.slab_cells[place.slab] + place.offset
        pages = layout.block_size // layout.page_size
        found = []
        for size in (shape.key_size, shape.value_size):
            run = layout.cells(layout.page_size * size * shape.dtype.size)
            found.append(_runs(first + self._page_in_block * run, shape.heads, pages * run, run))
            first = first + shape.heads * pages * run
        return found


def _runs(firsts: Indices, heads: int, head_stride: int, run: int) -> Indices:
    """For each first cell and each head, `run` cells in a row."""
    cells = firsts[:, None, None] + np.arange(heads)[:, None] * head_stride + np.arange(run)
    return cells.astype(np.int32)


class _Extractor:
    """The way from dense rows back to the pool, for the pages that some spans touch."""

    def __init__(self, pool: BlockPool, spans: Seq[Span], origins: Seq[int], width: int) -> None:
        page = pool.layout.page_size
        touched = [
            (row, position, (position - origin) // page)
            for row, (span, origin) in enumerate(zip(spans, origins, strict=True))
            for position in range(span.start // page * page, span.end, page)
        ]
        self._rows, positions, self._page_in_row = np.array(touched, np.int32).T
        self._pages = _Pages(pool, spans, self._rows, positions)
        self._pool = pool
        self._row_pages = width // page
        self._routes: dict[object, list[tuple[mx.array, Indices]]] = {}

    def __call__(self, index: int, arrays: Arrays) -> list[Change]:
        key = self._pages.key(index)
        if key not in self._routes:
            self._routes[key] = [self._route(index, cells) for cells in self._pages.cells(index)]
        layout = self._pool.layout
        slab, stored = layout.places[index].slab, cast(LayerShape, layout.layers[index]).pack(arrays)
        return [
            Change(slab, targets, self._pool.as_cells(array)[sources])
            for array, (sources, targets) in zip(stored, self._routes[key], strict=True)
            if targets.size
        ]

    def _route(self, index: int, targets: Indices) -> tuple[mx.array, Indices]:
        _, heads, run = targets.shape
        firsts = (self._rows * heads * self._row_pages + self._page_in_row) * run
        sources = _runs(firsts, heads, self._row_pages * run, run)
        owned = self._pages.blocks(index) != NULL_BLOCK
        return mx.array(sources[owned].ravel()), targets[owned].ravel()
