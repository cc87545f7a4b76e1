"""Running the steps that a scheduler hands out."""

import random
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, cast

import mlx.core as mx

from vllm_mlx.runtime.adjustments import Bitmask
from vllm_mlx.runtime.decode import DecodeBatch
from vllm_mlx.runtime.drafting import NgramDrafter, accept, worth_verifying
from vllm_mlx.runtime.logprobs import Logprobs
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool
from vllm_mlx.runtime.prefill import SCORED_PASS_TOKENS, Prefiller
from vllm_mlx.runtime.sampler import Sampler, SamplerSettings
from vllm_mlx.runtime.sequence import Sequence


@dataclass
class StepOutput:
    """A step that the device may still be working on. `rows` are the sequences that got a token.

    They may include some that have left. With `drafts`, `sampled` has a column for each position, and
    `logprobs` a row for each of its entries.
    """

    rows: list[Sequence]
    sampled: mx.array | None = None
    logprobs: Logprobs | None = None
    drafts: list[list[int]] = field(default_factory=list)
    prompt_logprobs: dict[str, Logprobs] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def width(self) -> int:
        return 1 + max(map(len, self.drafts), default=0)

    def tokens(self) -> list[list[int]]:
        """Wait for each row's accepted draft and one token more. Any thread may call this."""
        with self._lock:
            sampled: Any = [] if self.sampled is None else self.sampled.tolist()
        if not self.drafts:
            return [[token] for token in sampled]
        return [accept(draft, row) for draft, row in zip(self.drafts, sampled, strict=True)]


class Runner:
    """Call `forward`, then `sample`, for each step.

    Every token is sampled from a one-token pass: a prompt is prefilled up to its last token, which then joins
    the decoding rows. So no logits are computed that nobody needs. While those rows stay the same, a step
    takes its input from the one before on the device, and is queued while that one still runs.

    With a `drafter`, a step also verifies a guess at the tokens that follow, when there is one. It then has
    to wait for the step before it.
    """

    def __init__(
        self,
        model: ServedModel,
        pool: BlockPool,
        workspace_bytes: int,
        settings: SamplerSettings | None = None,
        seed: int = 0,
        drafter: NgramDrafter | None = None,
        max_length: int = sys.maxsize,
    ) -> None:
        self.model = model
        self.pool = pool
        self.sequences: dict[str, Sequence] = {}
        self.drafter = drafter
        self.drafts: dict[str, list[int]] = {}  # those that the last `forward` verifies
        self._workspace_bytes = workspace_bytes
        self._max_length = max_length
        self._settings = settings or SamplerSettings()
        self._seeds = random.Random(seed)
        self._prefiller = Prefiller(model, pool, workspace_bytes, self._settings.report_logits)
        self._prefix_hits: set[int] = set()
        self._owners: dict[int, tuple[list[int], int]] = {}
        self._decoding: tuple[DecodeBatch, Sampler] | None = None
        self._logits: mx.array | None = None
        self._in_flight: deque[StepOutput] = deque()

    def add(self, sequence: Sequence) -> None:
        """Take on a sequence. One that is still known goes on in its own blocks, with a longer prompt."""
        if earlier := self.sequences.get(sequence.id):
            # Its dense row may owe the pool a block that the new tables are about to claim.
            self._close_batch()
            self.remove(sequence.id)
        if sequence.options.seed is None:
            # From our own generator, so that the ranks of a sharded model draw alike.
            sequence.options = replace(sequence.options, seed=self._seeds.getrandbits(64))
        self.sequences[sequence.id] = sequence
        hits = sequence.num_computed_tokens // self.pool.layout.block_size
        for table in sequence.block_tables:
            self._prefix_hits.update(table[:hits])
            self._claim(table, hits)
        self._prefix_hits.discard(NULL_BLOCK)
        if earlier and self.model.recurrent and earlier.length > sequence.num_computed_tokens + 1:
            # Its row ran on past the last answer, and a state cannot be rewound.
            sequence.num_replayed_tokens, sequence.num_computed_tokens = sequence.num_computed_tokens, 0
            sequence.images = earlier.images + sequence.images[len(earlier.images) :]  # with their pixels

    def append_blocks(self, sequence_id: str, new_blocks: Iterable[list[int]]) -> None:
        """Lengthen each of a sequence's block tables."""
        for table, blocks in zip(self.sequences[sequence_id].block_tables, new_blocks, strict=True):
            table += blocks
            self._claim(table, len(table) - len(blocks))

    def remove(self, sequence_id: str) -> None:
        """Forget a sequence, if it is known. Its blocks may have another owner from the next step on."""
        sequence = self.sequences.pop(sequence_id, None)
        if sequence is not None:
            self._prefiller.take_scores(sequence)
            self._release(sequence)

    def forward(self, counts: Mapping[str, int], draft_slots: Mapping[str, int] | None = None) -> None:
        """Queue the passes over so many more tokens of each sequence, given in the scheduler's order.

        A sequence in `draft_slots` has blocks for so many drafted tokens after those.
        """
        self._settle(keep=1)
        scheduled = [self.sequences[key] for key in counts]
        for sequence in scheduled:
            sequence.num_scheduled_tokens = counts[sequence.id] + sequence.num_replayed_tokens
            sequence.num_replayed_tokens = 0
        if self._decoding:
            # A scheduler leaves out a sequence whose last token is in flight, and removes it a step later.
            for sequence in self._decoding[0].members.difference(scheduled):
                if sequence.output_length >= sequence.options.max_tokens:
                    self._release(sequence)
        batch = self._decoding[0] if self._decoding else None
        if not (batch and batch.can_go_on and set(scheduled) == batch.members):
            batch = self._regroup(scheduled)
        self.drafts = self._draft(batch, draft_slots) if batch and draft_slots else {}
        self._logits = batch.step(self._inputs(batch), self.drafts) if batch else None
        for sequence in scheduled:
            sequence.num_computed_tokens += sequence.num_scheduled_tokens

    def sample(self, masks: Mapping[str, Bitmask] | None = None) -> StepOutput:
        """Queue the choice of tokens for each sequence that `forward` took to its end.

        A sequence's `masks` have a row for each position.
        """
        logits, self._logits = self._logits, None
        if logits is None or self._decoding is None:
            return StepOutput([])
        batch, sampler = self._decoding
        if sampler.reads_last_token:
            self._settle()
        by_row = (
            {index: masks[row.id] for index, row in enumerate(batch.rows) if row.id in masks} if masks else {}
        )
        if drafts := list(self.drafts.values()):
            output = StepOutput(batch.rows, *sampler.verify(logits, by_row, drafts), drafts)
        else:
            first_masks = {index: mask[0] for index, mask in by_row.items()}
            output = StepOutput(batch.rows, *sampler(logits.squeeze(1), first_masks))
        for row in batch.rows:
            row.in_flight += 1
            if row.options.prompt_logprobs is not None and (scores := self._prefiller.take_scores(row)):
                output.prompt_logprobs[row.id] = scores
        mx.async_eval(output.sampled, output.logprobs, output.prompt_logprobs)
        self._in_flight.append(output)
        return output

    def start_forward(self) -> None:
        """Let the device begin before `sample`, when that has to wait for a grammar."""
        mx.async_eval(self._logits)

    def next_drafts(self) -> dict[str, list[int]]:
        """Wait for the last step, and tell what the next one will draft, as far as it gets slots."""
        self._settle()
        if not (self._decoding and self.drafter):
            return {}
        return {row.id: self.drafter.draft(row) for row in self._decoding[0].members}

    def _draft(self, batch: DecodeBatch, slots: Mapping[str, int]) -> dict[str, list[int]]:
        drafter = cast(NgramDrafter, self.drafter)
        # The memory budget has room for the logits of so many positions.
        room = max(min(batch.room, SCORED_PASS_TOKENS // len(batch.rows)) - 1, 0)

        def embeddable(tokens: list[int]) -> list[int]:
            """A prompt may hold tokens that the model has no embedding for, such as an image's."""
            return list(takewhile(lambda token: token < self.model.vocab_size, tokens))

        def draft() -> list[list[int]]:
            return worth_verifying(
                embeddable(drafter.draft(row)[: min(slots.get(row.id, 0), room)]) for row in batch.rows
            )

        # Waiting for the last token stalls the device, so first see whether the tokens before it repeat.
        if self._in_flight and not draft():
            return {}
        self._settle()
        return {row.id: tokens for row, tokens in zip(batch.rows, draft(), strict=False)}

    def _inputs(self, batch: DecodeBatch) -> mx.array:
        """Each row's last token, and then its draft."""
        if self._in_flight:
            return cast(mx.array, self._in_flight[-1].sampled)[:, None]
        rows = [[row.tokens[-1], *self.drafts.get(row.id, ())] for row in batch.rows]
        width = max(map(len, rows))
        return mx.array([row + [0] * (width - len(row)) for row in rows], mx.uint32)

    def _regroup(self, scheduled: list[Sequence]) -> DecodeBatch | None:
        self._close_batch()
        self._prefiller.run(scheduled, self._prefix_hits)
        self._prefix_hits.clear()
        sampling = [sequence for sequence in scheduled if sequence.step.stop == sequence.length]
        if not sampling:
            return None
        batch = DecodeBatch(self.model, self.pool, sampling, self._workspace_bytes, self._max_length)
        self._decoding = batch, Sampler(batch.rows, self.model.vocab_size, self._settings)
        return batch

    def _claim(self, table: list[int], first: int) -> None:
        """Take a table's blocks from `first` on away from the table that had them last.

        A scheduler does not say when it frees a block that has left a window, or an old recurrent state.
        Dense rows still owe such a block its contents while a prefix can hit it, but not once it is reused.
        """
        for index in range(first, len(table)):
            if (block := table[index]) != NULL_BLOCK:
                if owner := self._owners.get(block):
                    owner[0][owner[1]] = NULL_BLOCK
                self._owners[block] = table, index

    def _release(self, sequence: Sequence) -> None:
        if self._decoding and sequence in (batch := self._decoding[0]).members:
            batch.release(sequence)
            if not batch.members:
                self._close_batch()

    def _close_batch(self) -> None:
        self._settle(keep=1)
        if self._decoding:
            self._decoding[0].close()
            self._decoding = None
        self._settle()

    def _settle(self, keep: int = 0) -> None:
        """Move sampled tokens to their sequences, except those of the last `keep` steps without drafts."""
        while len(self._in_flight) > keep or (self._in_flight and self._in_flight[-1].drafts):
            output = self._in_flight.popleft()
            sampled = output.tokens()
            for row, tokens in zip(output.rows, sampled, strict=True):
                row.tokens += tokens
                row.in_flight -= 1
                row.num_computed_tokens += len(tokens) - 1
            if output.drafts:
                self._take_back_rejected(output, [len(tokens) - 1 for tokens in sampled])

    def _take_back_rejected(self, output: StepOutput, accepted: list[int]) -> None:
        assert self._decoding is not None
        assert self.drafter is not None
        self._decoding[0].rewind([output.width - 1 - count for count in accepted])
        for row, draft, count in zip(output.rows, output.drafts, accepted, strict=True):
            if draft:
                self.drafter.observe(row, len(draft), count)
