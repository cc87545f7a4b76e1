"""Running an encoder on prompts laid end to end, so that any number of them is one pass.

Only attention needs rows. It takes them in groups of similar length, and nothing else computes padding.
"""

from collections.abc import Sequence as Seq
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime import fusion


@dataclass(frozen=True)
class Group:
    """Prompts in rows, padded to the longest."""

    tokens: mx.array
    token_types: mx.array | None
    lengths: list[int]


def encode(module: Any, groups: Seq[Group]) -> list[mx.array]:
    """Each group's last hidden states, from mlx-vlm's BERT or RoBERTa."""
    routes = _Routes(groups, module.config.num_attention_heads)
    embedded = [module.embeddings(group.tokens, group.token_types).flatten(0, 1) for group in groups]
    hidden = mx.concatenate(embedded)[routes.real]
    for layer in module.layers:
        attended = layer.attention.output(_attend(layer.attention.self, hidden, routes), hidden)
        hidden = layer.output(layer.intermediate(attended), attended)
    return [hidden[places] for places in routes.places]


class _Routes:
    """Indices between the run of real tokens and the groups' rows. All layers share them."""

    def __init__(self, groups: Seq[Group], heads: int) -> None:
        self.places: list[mx.array] = []  # by row and column, a token's place in the run
        self.masks: list[mx.array] = []
        # Attention's routes move single heads, so that no transpose has to be copied.
        self.inputs: list[mx.array] = []
        real, outputs = [], []
        packed = padded = 0
        parts = mx.arange(3 * heads).reshape(3, 1, heads, 1)
        for group in groups:
            width = group.tokens.shape[1]
            is_real: Any = np.arange(width) < np.array(group.lengths)[:, None]
            # Padding repeats the last real token, and is masked.
            places = mx.array(packed - 1 + is_real.cumsum(dtype=np.int32).reshape(is_real.shape))
            self.places.append(places)
            self.masks.append(mx.array(is_real[:, None, None]))
            self.inputs.append((3 * heads * places[:, None] + parts).flatten(0, 1))
            rows, columns = is_real.nonzero()
            real.append(padded + rows * width + columns)
            first_head = (padded + rows * width) * heads + columns
            outputs.append(first_head[:, None] + width * np.arange(heads))
            packed, padded = packed + len(rows), padded + is_real.size
        self.real = mx.array(np.concatenate(real, dtype=np.int32))
        self.outputs = mx.array(np.concatenate(outputs, dtype=np.int32))


def _attend(attention: Any, hidden: mx.array, routes: _Routes) -> mx.array:
    size = attention.head_dim
    projected = fusion.side_by_side(attention, ("query", "key", "value"), hidden).reshape(-1, size)
    attended = []
    for inputs, mask in zip(routes.inputs, routes.masks, strict=True):
        queries, keys, values = mx.split(projected[inputs], 3)
        rows = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=attention.scale, mask=mask)
        attended.append(rows.reshape(-1, size))
    return mx.concatenate(attended)[routes.outputs].flatten(1)
