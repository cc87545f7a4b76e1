"""Choosing the next token for a batch of rows, each with its own options, without waiting for the device."""

import hashlib
import math
from collections.abc import Mapping
from collections.abc import Sequence as Seq
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime import adjustments
from vllm_mlx.runtime.adjustments import NEVER, Bitmask, Penalties, allows, column, unless_empty
from vllm_mlx.runtime.logprobs import Logprobs, interleave, report
from vllm_mlx.runtime.sequence import SamplingOptions, Sequence


@dataclass(frozen=True)
class SamplerSettings:
    """What holds for every request."""

    report_processed: bool = False  # report scores after penalties, temperature and truncation
    report_logits: bool = False  # report them without normalizing
    masked_tokens: tuple[int, ...] = ()


class Sampler:
    """Made once for a set of rows with no token in flight, and called at each of their steps.

    Work that no row asks for is left out of the graph.
    """

    def __init__(self, rows: Seq[Sequence], vocab_size: int, settings: SamplerSettings) -> None:
        options = [row.options for row in rows]
        self._rows = rows
        self._settings = settings
        biases = (adjustments.allowed_bias(rows, vocab_size), adjustments.logit_bias(rows, vocab_size))
        self._biases = [bias for bias in biases if bias is not None]
        self._penalties = Penalties(rows, vocab_size) if any(o.has_penalties for o in options) else None
        self._has_bans = any(o.min_tokens or o.bad_words for o in options)
        self._draw = _Draw(options, vocab_size) if any(o.temperature for o in options) else None
        counts = [len(o.logprob_tokens) or o.logprobs for o in options]
        self._reported = max((min(count, vocab_size) for count in counts if count is not None), default=None)
        adjusts = self._biases or self._penalties or self._has_bans or settings.masked_tokens
        self._is_plain = not (adjusts or self._draw) and self._reported is None
        self._has_long_bans = any(len(word) > 1 for o in options for word in o.bad_words)
        self._budgets = {index: row.thinking for index, row in enumerate(rows) if row.thinking}

    @property
    def reads_last_token(self) -> bool:
        """Whether the next call needs the tokens that are in flight."""
        return self._has_long_bans or any(
            budget.may_be_spent(self._rows[index].tokens, self._rows[index].in_flight)
            for index, budget in self._budgets.items()
        )

    def __call__(self, logits: mx.array, masks: Mapping[int, Bitmask]) -> tuple[mx.array, Logprobs | None]:
        return self._choose(logits, masks, self._forced_tokens(), self._rows)

    def verify(
        self, logits: mx.array, masks: Mapping[int, Bitmask], drafts: Seq[list[int]]
    ) -> tuple[mx.array, Logprobs | None]:
        """A token for each row and position, chosen as if the row's draft had been chosen up to there.

        So a row's tokens are those that it would get one at a time, up to the first that is not the draft's.
        Logprobs are ordered by row and then by position.
        """
        width = logits.shape[1]
        forced = [self._forced_tokens(drafts, place) for place in range(width)]
        if self._is_plain and not masks and not any(forced):
            return mx.argmax(logits, axis=2), None
        expected = mx.array([draft + [-1] * (width - len(draft)) for draft in drafts])
        on_course = mx.ones(len(drafts), mx.bool_)
        choices, reports = [], []
        for place in range(width):
            rows = self._rows
            if self._draw or self._has_bans:
                ahead = zip(rows, drafts, strict=True)
                rows = [replace(row, tokens=row.tokens + draft[:place]) for row, draft in ahead]
            masks_here = {row: mask[place] for row, mask in masks.items()}
            tokens, scores = self._choose(logits[:, place], masks_here, forced[place], rows, on_course)
            on_course = on_course & (tokens == expected[:, place])
            choices.append(tokens)
            reports += [scores] if scores else []
        return mx.stack(choices, axis=1), interleave(reports) if reports else None

    def _forced_tokens(self, drafts: Seq[list[int]] = (), place: int = 0) -> dict[int, int]:
        """By row, the token that a spent thinking budget demands after so many tokens of its draft."""
        forced = {
            index: budget.forced_token(self._rows[index].tokens, drafts[index][:place] if place else ())
            for index, budget in self._budgets.items()
        }
        return {index: token for index, token in forced.items() if token is not None}

    def _choose(
        self,
        logits: mx.array,
        masks: Mapping[int, Bitmask],
        forced: Mapping[int, int],
        rows: Seq[Sequence],
        counted: int | mx.array = 1,
    ) -> tuple[mx.array, Logprobs | None]:
        if masks:
            logits = adjustments.apply_bitmasks(logits, masks)
            # vLLM fails a request at a token that its grammar rejects.
            forced = {
                row: token for row, token in forced.items() if row not in masks or allows(masks[row], token)
            }
        if masked := self._settings.masked_tokens:
            logits = unless_empty(logits.at[:, mx.array(masked)].minimum(NEVER), logits)
        scores = self._adjust(logits, rows)
        if forced:
            scores = adjustments.force(scores, forced)
        if self._draw:
            scores = self._draw.truncate(scores)
            tokens = mx.argmax(scores + self._draw.noise(rows), axis=1)
        else:
            tokens = mx.argmax(scores, axis=1)
        if self._penalties:
            self._penalties.count(tokens, counted)
        if self._reported is None:
            return tokens, None
        return tokens, report(
            scores if self._settings.report_processed else logits,
            tokens,
            self._reported,
            named=[row.options.logprob_tokens for row in self._rows],
            normalize=not self._settings.report_logits,
        )

    def _adjust(self, logits: mx.array, rows: Seq[Sequence]) -> mx.array:
        for bias in self._biases:
            logits = unless_empty(logits + bias, logits)
        if self._penalties:
            logits = unless_empty(self._penalties.apply(logits.astype(mx.float32)), logits)
        return adjustments.apply_bans(logits, rows) if self._has_bans else logits


class _Draw:
    """Temperature, truncation and Gumbel noise: the largest noisy score is a draw from the softmax."""

    def __init__(self, options: Seq[SamplingOptions], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._temperature = column(o.temperature or 1 for o in options)
        self._is_random = (
            None if all(o.temperature for o in options) else column(o.temperature > 0 for o in options)
        )
        self._min_p_gap = None
        if any(o.min_p for o in options):
            self._min_p_gap = column(math.log(o.min_p) if o.min_p else NEVER for o in options)
        top_k = [min(o.top_k or vocab_size, vocab_size) for o in options]
        limited = [k < vocab_size or o.top_p < 1 for k, o in zip(top_k, options, strict=True)]
        # Only this many of the best scores need sorting.
        self._candidates = max((k for k, limit in zip(top_k, limited, strict=True) if limit), default=0)
        self._limited = mx.array(limited)[:, None]
        self._top_k = mx.array(top_k)[:, None]
        # Rounding can take a running sum past 1, which must not cut a row that has no top-p.
        self._top_p = column(o.top_p if o.top_p < 1 else math.inf for o in options)

    def truncate(self, logits: mx.array) -> mx.array:
        scores = logits.astype(mx.float32) / self._temperature
        if self._min_p_gap is not None:
            scores = mx.where(scores < scores.max(axis=1, keepdims=True) + self._min_p_gap, NEVER, scores)
        if not self._candidates:
            return scores
        best = scores if self._candidates == self._vocab_size else mx.topk(scores, self._candidates, axis=1)
        best = -mx.sort(-best, axis=1)
        in_top_k = mx.arange(self._candidates) < self._top_k
        shares = mx.softmax(mx.where(in_top_k, best, NEVER), axis=1)
        kept = in_top_k & (mx.cumsum(shares, axis=1, inclusive=False) < self._top_p)
        last = mx.maximum(kept.sum(axis=1, keepdims=True) - 1, 0)
        return mx.where(self._limited & (scores < mx.take_along_axis(best, last, axis=1)), NEVER, scores)

    def noise(self, rows: Seq[Sequence]) -> mx.array:
        # A key for each seed and position: neither the rest of the batch nor a preemption changes a draw.
        digests = b"".join(
            hashlib.blake2b(f"{row.options.seed} {row.length}".encode(), digest_size=8).digest()
            for row in rows
        )
        keys = mx.array(np.frombuffer(digests, np.uint32).reshape(-1, 2))
        noise: mx.array = mx.vmap(lambda key: mx.random.gumbel((self._vocab_size,), key=key))(keys)
        return noise if self._is_random is None else mx.where(self._is_random, noise, 0.0)
