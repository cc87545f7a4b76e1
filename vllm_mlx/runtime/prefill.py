"""Computing keys and values for tokens that are already known."""

import sys
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime import logprobs
from vllm_mlx.runtime.batching import Piece, PrefillLimits, prefill_passes
from vllm_mlx.runtime.images import cut_outside
from vllm_mlx.runtime.logprobs import Logprobs
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.passes import stream
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.sequence import Sequence, Span
from vllm_mlx.runtime.thresholds import thresholds

PASS_TOKENS = 2048
# A scored pass holds float32 logits for every position.
SCORED_PASS_TOKENS = 256
# What the budget sets aside for attention scores, however small the workspace is.
RESERVED_SCORE_BYTES = 256 * 2**20


def prefill_limits(model: ServedModel, workspace_bytes: int) -> PrefillLimits:
    # Padding would enter a recurrent state.
    padding = 0 if model.recurrent else thresholds().padding
    cut = model.recurrent and model.ragged
    # No rows are decoding during a prefill, so scores can borrow from their workspace.
    score_room = max(RESERVED_SCORE_BYTES, workspace_bytes // 2)
    scores = score_room // model.score_bytes if model.score_bytes else sys.maxsize
    return PrefillLimits(PASS_TOKENS, padding, model.fits(workspace_bytes), cut, scores)


def padded_tokens(rows: list[Piece]) -> mx.array:
    tokens = np.zeros((len(rows), rows[0].size), np.int32)
    for line, row in zip(tokens, rows, strict=True):
        line[: row.size] = row.sequence.tokens[row.start : row.end]
    return mx.array(tokens)


class Prefiller:
    def __init__(
        self, model: ServedModel, pool: BlockPool, workspace_bytes: int, report_logits: bool
    ) -> None:
        self._model = model
        self._pool = pool
        self._limits = prefill_limits(model, workspace_bytes)
        self._report_logits = report_logits
        self._scores: dict[Sequence, list[Logprobs]] = {}

    def run(self, sequences: list[Sequence], prefix_hits: set[int]) -> None:
        """Compute each sequence's step, but for a last token, which is left to the decoding rows."""
        block_size = self._pool.layout.block_size
        pieces: list[Piece] = []
        for sequence in sequences:
            end = min(sequence.step.stop, sequence.length - 1)
            pieces += _pieces(sequence, end, self._limits, getattr(self._model.module, "whole_images", False))
            blocks = (table[end // block_size] for table in sequence.block_tables)
            if end < sequence.step.stop and not prefix_hits.isdisjoint(blocks):
                # A newcomer hits the block that this last token completes, and needs its keys now.
                pieces.append(Piece(sequence, end, end + 1, advances_state=False))
        for rows in prefill_passes(pieces, block_size, self._limits):
            tokens = padded_tokens(rows)
            spans = [row.sequence.span(row.start, row.end, row.advances_state) for row in rows]
            if rows[0].scored:
                self._run_scored(rows[0], spans, tokens)
            else:
                stream(self._model.forward(spans), self._pool, spans, tokens)

    def _run_scored(self, piece: Piece, spans: list[Span], tokens: mx.array) -> None:
        following = mx.array(piece.sequence.tokens[piece.start + 1 : piece.end + 1])
        count = min(piece.sequence.options.prompt_logprobs or 0, self._model.vocab_size)

        def score(logits: mx.array) -> Logprobs:
            return logprobs.report(logits[0], following, count, normalize=not self._report_logits)

        scores = stream(self._model.forward(spans), self._pool, spans, tokens, score)
        self._scores.setdefault(piece.sequence, []).append(scores)

    def take_scores(self, sequence: Sequence) -> Logprobs | None:
        """The prompt logprobs gathered so far, which are then forgotten."""
        parts = self._scores.pop(sequence, None)
        return logprobs.join(parts) if parts else None


def _pieces(sequence: Sequence, end: int, limits: PrefillLimits, whole_images: bool) -> Iterator[Piece]:
    scored = range(0)
    # A sequence that comes back after a preemption has reported its prompt already.
    if sequence.options.prompt_logprobs is not None and not sequence.output_length:
        scored = range(sequence.options.prompt_logprobs_start, sequence.prompt_length - 1)
    start = sequence.num_computed_tokens
    while start < end:
        if start in scored:
            stop = min(start + SCORED_PASS_TOKENS, scored.stop, end)
        else:
            stop = min(start + limits.tokens, scored.start if start < scored.start else end, end)
        stop = min(stop, start + limits.tokens_at(stop))
        if whole_images:
            stop = cut_outside(sequence.images, start, stop)
        yield Piece(sequence, start, stop, start in scored)
        start = stop
