"""The sequences that get new tokens in a step."""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, pairwise

import mlx.core as mx

from vllm_mlx.runtime.batching import decode_groups
from vllm_mlx.runtime.lora import join_loras
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.passes import Rows, stream
from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool
from vllm_mlx.runtime.sequence import Sequence
from vllm_mlx.runtime.thresholds import thresholds

# Dense rows grow in mlx-lm's steps, which MLX's attention kernels are tuned for.
GROWTH_COLUMNS = 256
# Another pass reads the weights again; with small weights, building its graph costs about this much.
MIN_PASS_BYTES = 256 * 2**20
# On CUDA, a width of whole growth steps selects cuDNN, whose cost to the host only long rows repay.
SHORT_COLUMNS = 8192


def _width(length: int, page_size: int) -> int:
    growth = math.lcm(GROWTH_COLUMNS, page_size)
    width = (length // growth + 1) * growth
    return width + page_size if width < SHORT_COLUMNS else width


class DecodeBatch:
    """Lasts until a sequence joins, or until the rows of those that left have cost as much as a new batch.

    Rows stay dense if they fit in the workspace. If not, it serves one step, streamed through the pool.
    """

    def __init__(
        self,
        model: ServedModel,
        pool: BlockPool,
        sequences: list[Sequence],
        workspace_bytes: int,
        max_length: int,
    ) -> None:
        self._pool = pool
        self.members = set(sequences)
        # In passes. Exact, as the ranks of a sharded model release rows in any order and must agree.
        self._idle_share = Fraction(0)
        self._idle_allowance = Fraction(thresholds().idle_passes)
        pass_tokens = max(model.weight_bytes, MIN_PASS_BYTES) // max(model.kv_bytes_per_token, 1)
        groups = decode_groups(sequences, pass_tokens if model.ragged else 0, model.fits(workspace_bytes))
        self.rows = [sequence for group in groups for sequence in group]
        grouped = [[row.span(row.length - 1, row.length) for row in group] for group in groups]
        joined = join_loras(row.lora for row in self.rows)
        self._forwards = [model.forward(spans, joined) for spans in grouped]
        self._parts = [slice(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]
        # Padding too must stay within the positions that the model has.
        rooms = [
            min(_width(spans[0].end, pool.layout.page_size), max_length) - spans[0].start for spans in grouped
        ]
        self._streamed_room, self._most_room = min(rooms), max(rooms)
        dense = list(zip(grouped, rooms, strict=True))
        self._dense: list[Rows] = []
        if (
            sum(len(spans) * model.row_bytes(spans[0].start, room) for spans, room in dense)
            <= workspace_bytes
        ):
            self._dense = [Rows(pool, spans, room) for spans, room in dense]

    @property
    def room(self) -> int:
        """How many more tokens every row can take."""
        return min((rows.room for rows in self._dense), default=self._streamed_room)

    @property
    def can_go_on(self) -> bool:
        return self.room > 0 and self._idle_share <= self._idle_allowance

    def release(self, sequence: Sequence) -> None:
        """Let a member that will never run again leave. Its row goes on decoding, for nobody.

        What that adds lands past the sequence's last full block, where no prefix hits, or in no block at all.
        """
        self.members.remove(sequence)
        place = self.rows.index(sequence)
        group = next(part for part in self._parts if place < part.stop)
        self._idle_share += Fraction(1, group.stop - group.start)
        for table in sequence.block_tables:
            table += [NULL_BLOCK] * math.ceil(self._most_room / self._pool.layout.block_size)

    def step(self, tokens: mx.array, drafts: Mapping[str, list[int]]) -> mx.array:
        """The logits that follow each of `tokens`: a row's last token, its draft, and then padding."""
        self._idle_allowance -= self._idle_share
        if len(self._dense) == 1:
            return self._dense[0].run(self._forwards[0], tokens)
        groups = zip(self._forwards, self._parts, strict=True)
        if self._dense:
            dense = zip(self._dense, groups, strict=True)
            return mx.concatenate([rows.run(forward, tokens[part]) for rows, (forward, part) in dense])
        self._streamed_room = 0
        spans = [row.span(row.length - 1, row.length + len(drafts.get(row.id, ()))) for row in self.rows]
        return mx.concatenate(
            [stream(run, self._pool, spans[part], tokens[part], lambda out: out) for run, part in groups]
        )

    def rewind(self, counts: list[int]) -> None:
        """Forget so many of each row's last tokens. In the pool, the next step overwrites them."""
        for rows, part in zip(self._dense, self._parts, strict=False):
            rows.rewind(counts[part])

    def close(self) -> None:
        """Bring the pool up to date."""
        if self._dense:
            self._pool.write([change for rows in self._dense for change in rows.changes()])
