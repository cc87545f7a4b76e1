"""What changes the logits before a token is drawn: masks, biases and penalties."""

from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Seq

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from vllm_mlx.runtime.sequence import Sequence

NEVER = float("-inf")
FORCED = 1e9  # the logit that vLLM gives a forced token
# Bit b of word w is set when token 32w + b may come next.
Bitmask = NDArray[np.int32]


def column(values: Iterable[float]) -> mx.array:
    return mx.array(list(values), mx.float32)[:, None]


def apply_bitmasks(logits: mx.array, masks: Mapping[int, Bitmask]) -> mx.array:
    rows, vocab_size = logits.shape
    words = np.full((rows, -(-vocab_size // 32)), -1, np.int32)
    for row, mask in masks.items():
        covered = min(len(mask), words.shape[1])
        words[row, :covered] = mask[:covered]
        words[row, covered:] = 0
    bits = (mx.array(words)[:, :, None] >> mx.arange(32)) & 1
    return mx.where(bits.reshape(rows, -1)[:, :vocab_size], logits, NEVER)


def allows(mask: Bitmask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(int(mask[word]) >> bit & 1)


def unless_empty(narrowed: mx.array, logits: mx.array) -> mx.array:
    """A rule that leaves a row no token gives way, for that row and step, to the rules before it."""
    return mx.where(narrowed.max(axis=1, keepdims=True) > NEVER, narrowed, logits)


def force(logits: mx.array, tokens: Mapping[int, int]) -> mx.array:
    """Make these rows choose these tokens, whatever ruled them out."""
    rows, vocab_size = logits.shape
    wanted = mx.array([tokens.get(row, -1) for row in range(rows)])[:, None]
    return mx.where(mx.arange(vocab_size) == wanted, FORCED, logits.astype(mx.float32))


def allowed_bias(rows: Seq[Sequence], vocab_size: int) -> mx.array | None:
    """What rules out the tokens that are not among a row's `allowed_tokens`."""
    if all(row.options.allowed_tokens is None for row in rows):
        return None
    bias = np.zeros((len(rows), vocab_size), np.float32)
    for line, row in zip(bias, rows, strict=True):
        if row.options.allowed_tokens is not None:
            line[:] = NEVER
            line[list(row.options.allowed_tokens)] = 0
    return mx.array(bias)


def logit_bias(rows: Seq[Sequence], vocab_size: int) -> mx.array | None:
    if not any(row.options.logit_bias for row in rows):
        return None
    bias = np.zeros((len(rows), vocab_size), np.float32)
    for line, row in zip(bias, rows, strict=True):
        for token, amount in row.options.logit_bias.items():
            line[token] = amount
    return mx.array(bias)


def apply_bans(logits: mx.array, rows: Seq[Sequence]) -> mx.array:
    """Rule out completing a bad word, and then stopping too early."""
    for banned in (_bad_endings, _early_stops):
        # A tokenizer may know tokens that the model has no logit for.
        bans = {(index, token) for index, row in enumerate(rows) for token in banned(row)}
        if known := [ban for ban in bans if ban[1] < logits.shape[1]]:
            places = mx.array(known)
            logits = unless_empty(logits.at[places[:, 0], places[:, 1]].minimum(NEVER), logits)
    return logits


def _bad_endings(row: Sequence) -> Iterator[int]:
    for *lead, last in row.options.bad_words:
        if not lead or (len(lead) <= row.output_length and row.tokens[-len(lead) :] == lead):
            yield last


def _early_stops(row: Sequence) -> Iterator[int]:
    if row.output_length < row.options.min_tokens:
        yield from row.options.stop_tokens


class Penalties:
    """Counts stay on the device, so that a step need not wait for the token before it."""

    def __init__(self, rows: Seq[Sequence], vocab_size: int) -> None:
        in_prompt = np.zeros((len(rows), vocab_size), np.uint8)
        counts = np.zeros((len(rows), vocab_size), np.int32)
        for index, row in enumerate(rows):
            if row.options.has_penalties:
                prompt = np.array(row.tokens[: row.prompt_length])
                in_prompt[index, prompt[prompt < vocab_size]] = 1
                np.add.at(counts[index], row.tokens[row.prompt_length :], 1)
        self._in_prompt = mx.array(in_prompt) > 0
        self._counts = mx.array(counts)
        self._repetition = column(row.options.repetition_penalty for row in rows)
        self._frequency = column(row.options.frequency_penalty for row in rows)
        self._presence = column(row.options.presence_penalty for row in rows)

    def apply(self, logits: mx.array) -> mx.array:
        in_output = self._counts > 0
        factor = mx.where(self._in_prompt | in_output, self._repetition, 1.0)
        logits = mx.where(logits > 0, logits / factor, logits * factor)
        return logits - self._frequency * self._counts - self._presence * in_output

    def count(self, tokens: mx.array, times: int | mx.array) -> None:
        self._counts = self._counts.at[mx.arange(tokens.size), tokens].add(times)
