"""Running the steps that a scheduler hands out."""

import random
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import mlx.core as mx

from vllm_mlx.runtime.adjustments import Bitmask
from vllm_mlx.runtime.decode import DecodeBatch
from vllm_mlx.runtime.logprobs import Logprobs
from vllm_mlx.runtime.model import ServedModel
from vllm_mlx.runtime.pool import BlockPool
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
        self._workspace_tokens = workspace_bytes // model.kv_bytes_per_token
        self._settings = settings or SamplerSettings()
        self._seeds = random.Random(seed)
        self._prefiller = Prefiller(model, pool, self._workspace_tokens, self._settings.report_logits)
        self._prefix_hits: set[int] = set()
        self._decoding: tuple[DecodeBatch, Sampler] | None = None
        self._logits: mx.array | None = None
        self._in_flight: deque[StepOutput] = deque()

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.id)
        if sequence.options.seed is None:
            # From our own generator, so that the ranks of a sharded model draw alike.
            sequence.options = replace(sequence.options, seed=self._seeds.getrandbits(64))
        self.sequences[sequence.id] = sequence
        self._prefix_hits.update(sequence.blocks[: self.pool.blocks_for(sequence.computed)])

    def remove(self, sequence_id: str) -> None:
        """Forget a sequence, if it is known. Its blocks may have another owner from the next step on."""
        sequence = self.sequences.pop(sequence_id, None)
        if sequence is not None:
            self._prefiller.take_scores(sequence)
            if self._decoding and sequence in self._decoding[0].members:
                self._close_batch()

    def forward(self, counts: Mapping[str, int]) -> None:
        """Queue the passes over so many more tokens of each sequence, given in the scheduler's order."""
        ends = {(sequence := self.sequences[key]): sequence.computed + count for key, count in counts.items()}
        batch = self._decoding[0] if self._decoding else None
        if batch and batch.can_go_on and ends.keys() == batch.members:
            self._settle(keep=1)
            self._logits = batch.step(cast(mx.array, self._in_flight[-1].sampled))
        else:
            self._logits = self._regroup(ends)
        for sequence, end in ends.items():
            sequence.computed = end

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

    def _regroup(self, ends: dict[Sequence, int]) -> mx.array | None:
        self._close_batch()
        self._prefiller.run({sequence: self._prefill_end(sequence, end) for sequence, end in ends.items()})
        self._prefix_hits.clear()
        sampling = [sequence for sequence, end in ends.items() if end == sequence.length]
        if not sampling:
            return None
        batch = DecodeBatch(self.model, self.pool, sampling, self._workspace_tokens)
        self._decoding = batch, Sampler(batch.rows, self.model.vocab_size, self._settings)
        return batch.step(mx.array([row.tokens[-1] for row in batch.rows], mx.uint32))

    def _prefill_end(self, sequence: Sequence, end: int) -> int:
        # A newcomer may hit the block that this last token completes, and then needs it in the pool now.
        awaited = sequence.blocks[(end - 1) // self.pool.block_size] in self._prefix_hits
        return end if awaited or end < sequence.length else end - 1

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
