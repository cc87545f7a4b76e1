"""The block pool: keys and values at rest, under the block numbers that a scheduler hands out."""

from collections.abc import Sequence as Seq
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime.cache import KeysValues, LayerShape

# Schedulers never hand this block out, so it stays zero and pads short rows.
NULL_BLOCK = 0


@dataclass(frozen=True)
class Span:
    """The tokens from `start` up to `end` of one row, and that row's blocks."""

    blocks: list[int]
    start: int
    end: int


class BlockPool:
    """Each layer holds keys and values as (blocks x heads, block size, head size).

    A block's head is then one contiguous run, and a single `take` lays rows out as attention wants them.
    """

    def __init__(self, layers: Seq[LayerShape], blocks: int, block_size: int) -> None:
        self.layers = layers
        self.block_size = block_size
        self._arrays = [
            (
                mx.zeros((blocks * layer.heads, block_size, layer.key_size), layer.dtype),
                mx.zeros((blocks * layer.heads, block_size, layer.value_size), layer.dtype),
            )
            for layer in layers
        ]
        self._being_read = False
        mx.eval(self._arrays)

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._arrays)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def read(self, spans: Seq[Span], columns: int) -> list[KeysValues]:
        """Each layer's dense rows, filled up to each span's start. Evaluate them before the next write."""
        rows = len(spans)
        if not any(span.start for span in spans):
            return [layer.zeros(rows, columns) for layer in self.layers]
        table = np.full((rows, 1, columns // self.block_size), NULL_BLOCK, np.int32)
        for row, span in enumerate(spans):
            used = self.blocks_for(span.start)
            table[row, 0, :used] = span.blocks[:used]
        indices = {
            heads: mx.array(table * heads + np.arange(heads, dtype=np.int32)[:, None])
            for heads in {layer.heads for layer in self.layers}
        }
        self._being_read = True
        return [
            (
                keys[indices[layer.heads]].reshape(rows, layer.heads, columns, -1),
                values[indices[layer.heads]].reshape(rows, layer.heads, columns, -1),
            )
            for layer, (keys, values) in zip(self.layers, self._arrays, strict=True)
        ]

    def write(self, transfer: "Transfer", contents: list[KeysValues]) -> None:
        """Store what `transfer.extract` took from each layer."""
        mx.async_eval(contents)
        if self._being_read:
            # MLX writes in place only to an array that nothing else holds, a running kernel included.
            # Otherwise it copies the whole pool.
            mx.synchronize()
            self._being_read = False
        for layer, (keys, values), (new_keys, new_values) in zip(
            self.layers, self._arrays, contents, strict=True
        ):
            keys[transfer.targets[layer.heads]] = new_keys
            values[transfer.targets[layer.heads]] = new_values
        mx.async_eval(self._arrays)


class Transfer:
    """The way from dense rows back to the pool, for the blocks that some spans touch."""

    def __init__(self, pool: BlockPool, spans: Seq[Span], columns: int) -> None:
        self._block_size = pool.block_size
        touched = [
            (row, place, span.blocks[place])
            for row, span in enumerate(spans)
            for place in range(span.start // pool.block_size, pool.blocks_for(span.end))
        ]
        rows, places, blocks = np.array(touched, np.int32).T[:, :, None]
        self._sources: dict[int, mx.array] = {}
        self.targets: dict[int, mx.array] = {}
        for heads in {layer.heads for layer in pool.layers}:
            head = np.arange(heads, dtype=np.int32)
            sources = (rows * heads + head) * (columns // pool.block_size) + places
            self._sources[heads] = mx.array(sources.ravel())
            self.targets[heads] = mx.array((blocks * heads + head).ravel())

    def extract(self, keys: mx.array, values: mx.array) -> KeysValues:
        sources = self._sources[keys.shape[1]]
        return (
            keys.reshape(-1, self._block_size, keys.shape[3])[sources],
            values.reshape(-1, self._block_size, values.shape[3])[sources],
        )
