"""Running the steps of an embedding model: each prompt ends in one vector."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime.batching import Piece, PrefillLimits, prefill_passes
from vllm_mlx.runtime.model import SCORE_COPIES, ServedModel
from vllm_mlx.runtime.passes import stream
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.prefill import RESERVED_SCORE_BYTES, padded_tokens
from vllm_mlx.runtime.sequence import Sequence
from vllm_mlx.runtime.thresholds import thresholds

# For a prompt of a given length, the positions whose hidden states are averaged.
POOLED: dict[str, Callable[[int], range]] = {
    "CLS": lambda length: range(1),
    "LAST": lambda length: range(length - 1, length),
    "MEAN": range,
}


def encoder_limits(heads: int, dtype_bytes: int) -> PrefillLimits:
    """An encoder keeps no cache, so only padding and attention's scores split a step into passes."""
    scores = RESERVED_SCORE_BYTES // (SCORE_COPIES * heads * dtype_bytes)
    return PrefillLimits(sys.maxsize, thresholds().encoder_padding, lambda rows, length: True, scores=scores)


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
        self._sums: dict[str, mx.array] = {}

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.id)
        self._sequences[sequence.id] = sequence

    def append_blocks(self, sequence_id: str, new_blocks: Iterable[list[int]]) -> None:
        for table, blocks in zip(self._sequences[sequence_id].block_tables, new_blocks, strict=True):
            table += blocks

    def remove(self, sequence_id: str) -> None:
        self._sequences.pop(sequence_id, None)
        self._sums.pop(sequence_id, None)

    def embed(self, counts: Mapping[str, int]) -> dict[str, mx.array]:
        """Run so many more tokens of each sequence. Those that reach their end get a float32 vector."""
        scheduled = [self._sequences[key] for key in counts]
        for sequence in scheduled:
            sequence.num_scheduled_tokens = counts[sequence.id]
        pieces = [piece for sequence in scheduled for piece in self._pieces(sequence)]
        block_size = self._pool.layout.block_size if self._pool else 1
        for rows in prefill_passes(pieces, block_size, self._limits):
            for row, total in zip(rows, self._run(rows), strict=True):
                self._sums[row.sequence.id] = self._sums.get(row.sequence.id, 0) + total
        for sequence in scheduled:
            sequence.num_computed_tokens = sequence.step.stop
        return {
            sequence.id: self._sums[sequence.id] / len(self._pooled(sequence.length))
            for sequence in scheduled
            if sequence.num_computed_tokens == sequence.length
        }

    def _pieces(self, sequence: Sequence) -> Iterator[Piece]:
        step = sequence.step
        size = self._limits.tokens_at(step.stop) if self._pool else len(step)
        return (Piece(sequence, start, min(start + size, step.stop)) for start in step[::size])

    def _run(self, rows: list[Piece]) -> list[mx.array]:
        tokens, add_up = padded_tokens(rows), partial(self._add_up, rows)
        if self._pool:
            spans = [row.sequence.span(row.start, row.end) for row in rows]
            sums: list[mx.array] = stream(self._model.logits, self._pool, spans, tokens, add_up)
            return sums
        is_real, token_types = np.zeros(tokens.shape, bool), np.zeros(tokens.shape, np.int32)
        for index, row in enumerate(rows):
            segment = row.sequence.second_segment
            is_real[index, : row.size] = True
            token_types[index, segment.start : segment.stop] = 1
        sums = add_up(
            self._model.logits(tokens, [], mask=mx.array(is_real), token_types=mx.array(token_types))
        )
        mx.async_eval(sums)
        return sums

    def _add_up(self, rows: list[Piece], hidden: mx.array) -> list[mx.array]:
        sums = []
        for index, row in enumerate(rows):
            pooled = self._pooled(row.sequence.length)
            first, end = (min(max(edge - row.start, 0), row.size) for edge in (pooled.start, pooled.stop))
            sums.append(hidden[index, first:end].astype(mx.float32).sum(axis=0))
        return sums
