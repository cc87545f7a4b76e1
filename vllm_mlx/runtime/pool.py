"""The block pool: every layer's cache at rest, under the block numbers that a scheduler hands out."""

from collections import defaultdict
from collections.abc import Sequence as Seq
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from vllm_mlx.runtime.layout import Layout

# Schedulers never hand this block out. It stays zero, pads short rows, and marks a hole in a block table.
NULL_BLOCK = 0

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Change:
    """New contents for some cells of a slab."""

    slab: int
    cells: Indices
    contents: mx.array


class BlockPool:
    def __init__(self, layout: Layout, blocks: int) -> None:
        self.layout = layout
        self._cell_size = layout.cell_bytes // layout.dtype.size
        self._slabs = [
            mx.zeros((blocks * cells, self._cell_size), layout.dtype) for cells in layout.slab_cells
        ]
        self._being_read = self._being_written = False
        mx.eval(self._slabs)

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs)

    def read(self, slab: int, cells: mx.array, dtype: mx.Dtype) -> mx.array:
        """The contents of these cells, along a new last axis. Evaluate them before the next write."""
        self._being_read = True
        found = self._slabs[slab][cells]
        return found if dtype == found.dtype else found.view(dtype)

    def as_cells(self, array: mx.array) -> mx.array:
        """The bytes of an array that fills a whole number of cells, with a row for each."""
        cells = array.reshape(-1, self.layout.cell_bytes // array.itemsize)
        return cells if cells.dtype == self.layout.dtype else cells.view(self.layout.dtype)

    def write(self, changes: Seq[Change], together_with: object = None) -> None:
        """Queue the changes, and the evaluation of other arrays from the same pass."""
        by_slab = defaultdict(list)
        for change in changes:
            by_slab[change.slab].append(change)
        contents = {
            slab: mx.concatenate([part.contents for part in parts]) for slab, parts in by_slab.items()
        }
        # MLX writes in place only to an array that nothing else holds, a running kernel included. Otherwise
        # it copies the whole slab. So wait for the last write, and for this pass too if it reads the pool.
        if self._being_written and not self._being_read:
            mx.synchronize()
        mx.async_eval(contents, together_with)
        if self._being_read:
            mx.synchronize()
        targets: dict[tuple[int, ...], mx.array] = {}
        for slab, parts in by_slab.items():
            # Layers of one shape share their indices, which then go to the device once.
            key = tuple(id(part.cells) for part in parts)
            if key not in targets:
                targets[key] = mx.array(np.concatenate([part.cells for part in parts]))
            self._slabs[slab][targets[key]] = contents[slab]
        mx.async_eval(self._slabs)
        self._being_read, self._being_written = False, True
