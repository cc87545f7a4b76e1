"""Reporting how likely a token was, beside the likeliest others."""

from collections.abc import Sequence as Seq
from typing import NamedTuple

import mlx.core as mx


class Logprobs(NamedTuple):
    """A row for each position. Column 0 is the token that stands there; others follow, likeliest first."""

    tokens: mx.array
    values: mx.array
    ranks: mx.array  # of column 0; the likeliest token has rank 1


def join(parts: Seq[Logprobs]) -> Logprobs:
    return Logprobs(*(mx.concatenate(list(column)) for column in zip(*parts, strict=True)))


def interleave(parts: Seq[Logprobs]) -> Logprobs:
    """The first row of every part, then the second, and so on."""
    return Logprobs(*(mx.stack(list(column), axis=1).flatten(0, 1) for column in zip(*parts, strict=True)))


def report(
    logits: mx.array,
    chosen: mx.array,
    count: int,
    *,
    named: Seq[tuple[int, ...]] = (),
    normalize: bool = True,
) -> Logprobs:
    """Scores of `chosen` and `count` more tokens a row: the likeliest, or those that `named` lists."""
    scores = logits.astype(mx.float32)
    if normalize:
        scores = scores - mx.logsumexp(scores, axis=-1, keepdims=True)
    tokens = chosen.astype(mx.int32)[:, None]
    if count:
        others = _likeliest(scores, count)
        for row, names in enumerate(named):
            if names:
                others[row, : len(names)] = mx.array(names)
        tokens = mx.concatenate([tokens, others], axis=1)
    values = mx.take_along_axis(scores, tokens, axis=1)
    return Logprobs(tokens, values, (scores >= values[:, :1]).sum(axis=1))


def _likeliest(scores: mx.array, count: int) -> mx.array:
    tokens = mx.argpartition(-scores, count - 1, axis=1)[:, :count]
    order = mx.argsort(-mx.take_along_axis(scores, tokens, axis=1), axis=1)
    return mx.take_along_axis(tokens, order, axis=1).astype(mx.int32)
