"""Running an encoder on any number of prompts in one pass.

They come in groups of similar length, so there is little padding. Attention takes each group apart, and every
other layer takes all their tokens at once.
"""

from collections.abc import Sequence as Seq
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import mlx.core as mx

from vllm_mlx.runtime import fusion


@dataclass(frozen=True)
class Group:
    """Prompts in rows, padded to the longest."""

    tokens: mx.array
    token_types: mx.array | None
    lengths: list[int]


def encode(module: Any, groups: Seq[Group], start_early: bool = False) -> list[mx.array]:
    """Each group's last hidden states, from mlx-vlm's BERT or RoBERTa. All is lazy unless `start_early`."""
    masks = [
        mx.arange(group.tokens.shape[1]) < mx.array(group.lengths)[:, None, None, None] for group in groups
    ]
    embedded = [module.embeddings(group.tokens, group.token_types).flatten(0, 1) for group in groups]
    hidden = mx.concatenate(embedded)
    for layer in module.layers:
        attended = layer.attention.output(_attend(layer.attention.self, hidden, groups, masks), hidden)
        hidden = layer.output(layer.intermediate(attended), attended)
        if start_early:
            mx.async_eval(hidden)  # the device works on this layer while the next is built
    return _as_rows(hidden, groups)


def _attend(attention: Any, hidden: mx.array, groups: Seq[Group], masks: list[mx.array]) -> mx.array:
    projected = fusion.side_by_side(attention, ("query", "key", "value"), hidden)
    by_head = projected.reshape(len(hidden), -1, attention.head_dim)
    attended = []
    for rows, mask in zip(_as_rows(by_head, groups), masks, strict=True):
        queries, keys, values = mx.split(rows.swapaxes(1, 2), 3, axis=1)
        heads = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=attention.scale, mask=mask)
        attended.append(heads.swapaxes(1, 2).reshape(-1, hidden.shape[1]))
    return mx.concatenate(attended)


def _as_rows(states: mx.array, groups: Seq[Group]) -> list[mx.array]:
    cuts = list(accumulate(group.tokens.size for group in groups[:-1]))
    parts = zip(mx.split(states, cuts), groups, strict=True)
    return [mx.unflatten(part, 0, group.tokens.shape) for part, group in parts]
