"""Running the steps that a scheduler hands out."""

import random
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import mlx.core as mx

from vllm_mlx.runtime.adjustments import Bitmask
from vllm_mlx.runtime.decode import DecodeBatch
from vllm_mlx.runtime.logprobs import Logprobs
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.pool import NULL_BLOCK, BlockPool
from vllm_mlx.runtime.prefill import Prefiller
from vllm_mlx.runtime.sampler import Sampler, SamplerSettings
from vllm_mlx.runtime.sequence import Sequence


@dataclass
class StepOutput:
    """A step that the device may still be working on. `rows` are the sequences that got a token."""

    rows: list[Sequence]
    sampled: mx.array | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: dict[str, Logprobs] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def tokens(self) -> list[int]:
        """Wait for the step. Any thread may call this."""
        with self._lock:
            return [] if self.sampled is None else cast(list[int], self.sampled.tolist())


class Runner:
    """Call `forward`, then `sample`, for each step.

    Every token is sampled from a one-token pass: a prompt is prefilled up to its last token, which then joins
    the decoding rows. So no logits are computed that nobody needs. While those rows stay the same, a step
    takes its input from the one before on the device, and is queued while that one still runs.
    """

    def __init__(
        self,
        model: ServedModel,
        pool: BlockPool,
        workspace_bytes: int,
        settings: SamplerSettings | None = None,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.pool = pool
        self.sequences: dict[str, Sequence] = {}
        self._workspace_bytes = workspace_bytes
        self._settings = settings or SamplerSettings()
        self._seeds = random.Random(seed)
        self._prefiller = Prefiller(model, pool, workspace_bytes, self._settings.report_logits)
        self._prefix_hits: set[int] = set()
        self._owners: dict[int, tuple[list[int], int]] = {}
        self._decoding: tuple[DecodeBatch, Sampler] | None = None
        self._logits: mx.array | None = None
        self._in_flight: deque[StepOutput] = deque()

    def add(self, sequence: Sequence) -> None:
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
            if self._decoding and sequence in self._decoding[0].members:
                self._close_batch()

    def forward(self, counts: Mapping[str, int]) -> None:
        """Queue the passes over so many more tokens of each sequence, given in the scheduler's order."""
        scheduled = [self.sequences[key] for key in counts]
        for sequence in scheduled:
            sequence.num_scheduled_tokens = counts[sequence.id]
        batch = self._decoding[0] if self._decoding else None
        if batch and batch.can_go_on and set(scheduled) == batch.members:
            self._settle(keep=1)
            self._logits = batch.step(cast(mx.array, self._in_flight[-1].sampled))
        else:
            self._logits = self._regroup(scheduled)
        for sequence in scheduled:
            sequence.num_computed_tokens += sequence.num_scheduled_tokens

    def sample(self, masks: Mapping[str, Bitmask] | None = None) -> StepOutput:
        """Queue the choice of a token for each sequence that `forward` took to its end."""
        logits, self._logits = self._logits, None
        if logits is None or self._decoding is None:
            return StepOutput([])
        batch, sampler = self._decoding
        if sampler.reads_last_token:
            self._settle()
        by_row = (
            {index: masks[row.id] for index, row in enumerate(batch.rows) if row.id in masks} if masks else {}
        )
        output = StepOutput(batch.rows, *sampler(logits, by_row))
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

    def _regroup(self, scheduled: list[Sequence]) -> mx.array | None:
        self._close_batch()
        self._prefiller.run(scheduled, self._prefix_hits)
        self._prefix_hits.clear()
        sampling = [sequence for sequence in scheduled if sequence.step.stop == sequence.length]
        if not sampling:
            return None
        batch = DecodeBatch(self.model, self.pool, sampling, self._workspace_bytes)
        self._decoding = batch, Sampler(batch.rows, self.model.vocab_size, self._settings)
        return batch.step(mx.array([row.tokens[-1] for row in batch.rows], mx.uint32))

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

    def _close_batch(self) -> None:
        if self._decoding:
            self._decoding[0].close()
            self._decoding = None
        self._settle()

    def _settle(self, keep: int = 0) -> None:
        """Move sampled tokens to their sequences, except those of the last `keep` steps."""
        while len(self._in_flight) > keep:
            output = self._in_flight.popleft()
            for row, token in zip(output.rows, output.tokens(), strict=True):
                row.tokens.append(token)
                row.in_flight -= 1
