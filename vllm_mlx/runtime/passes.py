"""The two ways to run the model on the pool: streaming through it, or on rows that stay dense."""

from collections import defaultdict
from collections.abc import Callable
from collections.abc import Sequence as Seq
from dataclasses import replace
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from vllm_mlx.runtime.attention_rows import AttentionRows
from vllm_mlx.runtime.layers import StateShape
from vllm_mlx.runtime.pool import BlockPool, Change
from vllm_mlx.runtime.sequence import Span
from vllm_mlx.runtime.state_rows import StateRows

# The model, as a function of tokens and a cache for each layer.
Forward = Callable[[mx.array, list[Any]], mx.array]


class LayerRows(Protocol):
    """What the layers of one kind keep for some sequences, while it is out of the pool."""

    def open(self, tokens: int) -> Seq[Any]:
        """Each layer's cache for a pass that adds so many tokens to every row."""

    def close(self, caches: Seq[Any]) -> None:
        """Take the caches back after that pass."""

    def move_to(self, starts: Seq[int]) -> None:
        """Take each row back to a position that it has passed."""

    def changes(self, spans: Seq[Span]) -> list[Change]:
        """What the pool lacks, now that these spans are computed. The rows are then used up."""


class Rows:
    """Every layer's rows, with `room` for so many more tokens. No pass gathers anything."""

    def __init__(self, pool: BlockPool, spans: Seq[Span], room: int, streamed: bool = False) -> None:
        self._pool = pool
        self._spans = spans
        self._streamed = streamed
        self._room = room
        self._computed = np.zeros(len(spans), int)
        recurrent: list[int] = []
        by_window: defaultdict[int | None, list[int]] = defaultdict(list)
        for index, layer in enumerate(pool.layout.layers):
            (recurrent if isinstance(layer, StateShape) else by_window[layer.window]).append(index)
        self._kinds: list[tuple[list[int], LayerRows]] = [
            (layers, AttentionRows(pool, layers, spans, room, streamed)) for layers in by_window.values()
        ]
        if recurrent:
            self._kinds.append((recurrent, StateRows(pool, recurrent, spans)))

    @property
    def room(self) -> int:
        return self._room - int(self._computed.max())

    def run(self, forward: Forward, tokens: mx.array) -> mx.array:
        count = tokens.shape[1]
        caches: list[Any] = [None] * len(self._pool.layout.layers)
        for layers, rows in self._kinds:
            for index, cache in zip(layers, rows.open(count), strict=True):
                caches[index] = cache
        output = forward(tokens, caches)
        for layers, rows in self._kinds:
            rows.close([caches[index] for index in layers])
        self._computed += count
        return output

    def rewind(self, counts: Seq[int]) -> None:
        """Forget so many of each row's last tokens."""
        self._computed -= counts
        for _, rows in self._kinds:
            rows.move_to([span.end for span in self._computed_spans()])

    def changes(self) -> list[Change]:
        """What the pool lacks."""
        spans = self._spans if self._streamed else self._computed_spans()
        return [change for _, rows in self._kinds for change in rows.changes(spans)]

    def _computed_spans(self) -> list[Span]:
        """Dense rows go on past the spans that they began with."""
        counts = self._computed.tolist()
        return [
            replace(span, end=span.start + count) for span, count in zip(self._spans, counts, strict=True)
        ]


def stream(
    forward: Forward,
    pool: BlockPool,
    spans: Seq[Span],
    tokens: mx.array,
    keep: Callable[[mx.array], Any] = lambda output: None,
) -> Any:
    """One pass from the pool and back into it. Of the output, only what `keep` returns is computed.

    Rows whose spans are shorter than `tokens` end in padding.
    """
    rows = Rows(pool, spans, tokens.shape[1], streamed=True)
    kept = keep(rows.run(forward, tokens))
    pool.write(rows.changes(), together_with=kept)
    return kept
