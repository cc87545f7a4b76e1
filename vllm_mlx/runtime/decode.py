"""The sequences that each get one new token in a step."""

import math

import mlx.core as mx

from vllm_mlx.runtime.batching import decode_groups
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.passes import Rows, stream
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.sequence import Sequence

# Dense rows grow in mlx-lm's steps, which MLX's attention kernels are tuned for.
GROWTH_COLUMNS = 256
# Another pass reads the weights again; with small weights, building its graph costs about this much.
MIN_PASS_BYTES = 256 * 2**20
# On CUDA, short rows decode 7% faster when their width is no whole number of growth steps.
SHORT_COLUMNS = 1024


def _width(length: int, page_size: int) -> int:
    growth = math.lcm(GROWTH_COLUMNS, page_size)
    width = (length // growth + 1) * growth
    return width + page_size if width < SHORT_COLUMNS else width


class DecodeBatch:
    """Lasts as long as its members stay the same.

    Rows stay dense if they fit in the workspace. If not, it serves one step, streamed through the pool.
    """

    def __init__(
        self, model: ServedModel, pool: BlockPool, sequences: list[Sequence], workspace_bytes: int
    ) -> None:
        self._model = model
        self._pool = pool
        self.members = frozenset(sequences)
        pass_tokens = max(model.weight_bytes, MIN_PASS_BYTES) // max(model.kv_bytes_per_token, 1)
        groups = decode_groups(sequences, pass_tokens if model.ragged else 0, model.fits(workspace_bytes))
        self.rows = [sequence for group in groups for sequence in group]
        self._spans = [[row.span(row.length - 1, row.length) for row in group] for group in groups]
        rooms = [_width(spans[0].end, pool.layout.page_size) - spans[0].start for spans in self._spans]
        dense = list(zip(self._spans, rooms, strict=True))
        self._dense: list[Rows] = []
        if (
            sum(len(spans) * model.row_bytes(spans[0].start, room) for spans, room in dense)
            <= workspace_bytes
        ):
            self._dense = [Rows(pool, spans, room) for spans, room in dense]

    @property
    def can_go_on(self) -> bool:
        return bool(self._dense) and all(rows.room for rows in self._dense)

    def step(self, tokens: mx.array) -> mx.array:
        """The logits that follow `tokens`, one of each for every row."""
        forward, tokens = self._model.logits, tokens[:, None]
        if len(self._dense) == 1:
            return _only_token(self._dense[0].run(forward, tokens))
        logits = []
        first = 0
        for index, spans in enumerate(self._spans):
            part = tokens[first : first + len(spans)]
            first += len(spans)
            if self._dense:
                logits.append(_only_token(self._dense[index].run(forward, part)))
            else:
                logits.append(stream(forward, self._pool, spans, part, _only_token))
        return mx.concatenate(logits)

    def close(self) -> None:
        """Bring the pool up to date."""
        if self._dense:
            self._pool.write([change for rows in self._dense for change in rows.changes()])


def _only_token(logits: mx.array) -> mx.array:
    return logits.squeeze(1)
