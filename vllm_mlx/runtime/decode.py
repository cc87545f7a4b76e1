"""The sequences that each get one new token in a step."""

import math

import mlx.core as mx

from vllm_mlx.runtime.batching import decode_groups
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.passes import DenseRows, stream
from vllm_mlx.runtime.pool import BlockPool, Span
from vllm_mlx.runtime.sequence import Sequence

# Dense rows grow in mlx-lm's steps, which MLX's attention kernels are tuned for.
GROWTH_COLUMNS = 256
# Another pass reads the weights again; with small weights, building its graph costs about this much.
MIN_PASS_BYTES = 256 * 2**20
# On CUDA, short rows decode 7% faster when their width is no whole number of growth steps.
SHORT_COLUMNS = 1024


def _width(length: int, block_size: int) -> int:
    growth = math.lcm(GROWTH_COLUMNS, block_size)
    width = (length // growth + 1) * growth
    return width + block_size if width < SHORT_COLUMNS else width


class DecodeBatch:
    """Lasts as long as its members stay the same.

    Rows stay dense if they fit in the workspace. If not, it serves one step, streamed through the pool.
    """

    def __init__(
        self, model: ServedModel, pool: BlockPool, sequences: list[Sequence], workspace_tokens: int
    ) -> None:
        self._model = model
        self._pool = pool
        self.members = frozenset(sequences)
        pass_tokens = max(model.weight_bytes, MIN_PASS_BYTES) // model.kv_bytes_per_token
        groups = decode_groups(sequences, pass_tokens if model.ragged else 0, workspace_tokens)
        self.rows = [sequence for group in groups for sequence in group]
        self._spans = [[Span(row.blocks, row.length - 1, row.length) for row in group] for group in groups]
        widths = [_width(group[0].length, pool.block_size) for group in groups]
        self._dense: list[DenseRows] = []
        if sum(len(group) * width for group, width in zip(groups, widths, strict=True)) <= workspace_tokens:
            self._dense = [
                DenseRows(model, pool, spans, width) for spans, width in zip(self._spans, widths, strict=True)
            ]

    @property
    def can_go_on(self) -> bool:
        return bool(self._dense) and not any(rows.full for rows in self._dense)

    def step(self, tokens: mx.array) -> mx.array:
        """The logits that follow `tokens`, one of each for every row."""
        if len(self._dense) == 1:
            return self._dense[0].step(tokens)
        logits = []
        first = 0
        for index, spans in enumerate(self._spans):
            part = tokens[first : first + len(spans)]
            first += len(spans)
            if self._dense:
                logits.append(self._dense[index].step(part))
            else:
                logits.append(stream(self._model, self._pool, spans, part[:, None], lambda out: out[:, 0]))
        return mx.concatenate(logits)

    def close(self) -> None:
        """Bring the pool up to date."""
        for rows in self._dense:
            rows.write_back()
