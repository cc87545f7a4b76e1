"""Running the steps of an embedding model: each prompt ends in one vector."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime import encoding, fusion
from vllm_mlx.runtime.batching import Piece, PrefillLimits, prefill_passes
from vllm_mlx.runtime.model import SCORE_COPIES, ServedModel
from vllm_mlx.runtime.passes import stream
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.prefill import RESERVED_SCORE_BYTES, padded_tokens
from vllm_mlx.runtime.sequence import Sequence
from vllm_mlx.runtime.thresholds import thresholds

# The default step. No running request waits for an encoder, and on a GPU each step costs the host time.
ENCODER_STEP_TOKENS = 16384
# For a prompt of a given length, the positions whose hidden states are averaged.
POOLED: dict[str, Callable[[int], range]] = {
    "CLS": lambda length: range(1),
    "LAST": lambda length: range(length - 1, length),
    "MEAN": range,
}


def encoder_limits(heads: int, dtype_bytes: int) -> PrefillLimits:
    """An encoder's step is one pass. These limit each group of rows that its attention takes."""
    scores = RESERVED_SCORE_BYTES // (SCORE_COPIES * heads * dtype_bytes)
    padding = thresholds().encoder_padding
    return PrefillLimits(sys.maxsize, padding, lambda rows, length: True, scores=scores)


class Embedder:
    """The model is a backbone. An encoder has no `pool`, and must be given each prompt in one step."""

    def __init__(
        self, model: ServedModel, pool: BlockPool | None, limits: PrefillLimits, pooling: str
    ) -> None:
        self._model = model
        self._pool = pool
        self._pooled = POOLED[pooling]
        self._limits = limits
        self._sequences: dict[str, Sequence] = {}
        self._unfinished: dict[str, mx.array] = {}  # the part of each vector that earlier steps gave

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.id)
        self._sequences[sequence.id] = sequence

    def append_blocks(self, sequence_id: str, new_blocks: Iterable[list[int]]) -> None:
        for table, blocks in zip(self._sequences[sequence_id].block_tables, new_blocks, strict=True):
            table += blocks

    def remove(self, sequence_id: str) -> None:
        self._sequences.pop(sequence_id, None)
        self._unfinished.pop(sequence_id, None)

    def embed(self, counts: Mapping[str, int]) -> tuple[list[str], mx.array]:
        """Run so many more tokens of each sequence. Return those that reach their end, and their vectors."""
        scheduled = [self._sequences[key] for key in counts]
        for sequence in scheduled:
            sequence.num_scheduled_tokens = counts[sequence.id]
        pieces = [piece for sequence in scheduled for piece in self._pieces(sequence)]
        block_size = self._pool.layout.block_size if self._pool else 1
        grouped = list(prefill_passes(pieces, block_size, self._limits))
        if self._pool:
            parts = mx.concatenate([self._decode(self._pool, rows) for rows in grouped])
        else:
            parts = mx.concatenate(self._encode(grouped))
        places = {key: place for place, key in enumerate(counts)}
        owners = mx.array([places[row.sequence.id] for rows in grouped for row in rows])
        vectors = mx.zeros((len(scheduled), parts.shape[1])).at[owners].add(parts)
        for key in self._unfinished.keys() & counts.keys():
            vectors[places[key]] += self._unfinished.pop(key)
        finished = []
        for sequence in scheduled:
            sequence.num_computed_tokens = sequence.step.stop
            if sequence.num_computed_tokens == sequence.length:
                finished.append(sequence.id)
            else:
                self._unfinished[sequence.id] = vectors[places[sequence.id]]
        return finished, vectors[mx.array([places[key] for key in finished], mx.int32)]

    def _pieces(self, sequence: Sequence) -> Iterator[Piece]:
        step = sequence.step
        size = self._limits.tokens_at(step.stop) if self._pool else len(step)
        return (Piece(sequence, start, min(start + size, step.stop)) for start in step[::size])

    def _decode(self, pool: BlockPool, rows: list[Piece]) -> Any:
        spans = [row.sequence.span(row.start, row.end) for row in rows]
        keep = partial(self._pool_states, rows)
        return stream(self._model.forward(spans), pool, spans, padded_tokens(rows), keep)

    def _encode(self, grouped: list[list[Piece]]) -> list[mx.array]:
        groups = []
        for rows in grouped:
            tokens = padded_tokens(rows)
            token_types = np.zeros(tokens.shape, np.int32)
            for line, row in zip(token_types, rows, strict=True):
                line[row.sequence.second_segment.start : row.sequence.second_segment.stop] = 1
            groups.append(encoding.Group(tokens, mx.array(token_types), [row.size for row in rows]))
        with fusion.active():
            states = encoding.encode(self._model.module, groups, start_early=True)
        return list(map(self._pool_states, grouped, states))

    def _pool_states(self, rows: list[Piece], hidden: mx.array) -> mx.array:
        """Each row's part of its sequence's vector."""
        shares = np.zeros((*hidden.shape[:2], 1), np.float32)
        for line, row in zip(shares, rows, strict=True):
            pooled = self._pooled(row.sequence.length)
            first, end = (min(max(edge - row.start, 0), row.size) for edge in (pooled.start, pooled.stop))
            line[first:end] = 1 / len(pooled)
        # Not a matrix product, which a GPU may round to TF32.
        return (hidden * mx.array(shares)).sum(axis=1)
