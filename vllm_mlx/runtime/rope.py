"""RoPE from a table of frequencies, and LongRoPE, which has one for short sequences and one for long."""

from collections.abc import Callable
from collections.abc import Sequence as Seq
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

# For each row of the pass that is being built, the length by which its table is chosen.
_lengths: ContextVar[Seq[int]] = ContextVar("lengths", default=())


class TableRope(Module):
    """Turns each pair of channels by its frequency times the position, and scales it by `magnitude`."""

    def __init__(self, frequencies: list[float], magnitude: float, traditional: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dims = 2 * len(frequencies)
        self.traditional = traditional  # whether a pair is two neighbours
        self.magnitude = magnitude
        self._periods = 1 / mx.array(frequencies)
        mx.eval(self._periods)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self.magnitude != 1:
            x = x.at[..., : self.dims].multiply(self.magnitude)
        return mx.fast.rope(
            x, self.dims, traditional=self.traditional, base=None, scale=1, offset=offset, freqs=self._periods
        )


class LongRope(Module):
    """A sequence longer than `original` takes the long table for all its tokens.

    One that grows past it must be computed again, which is up to the scheduler.
    """

    def __init__(self, short: TableRope, long: TableRope, original: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.short, self.long, self.original = short, long, original

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        is_long = [length > self.original for length in _lengths.get()]
        if not any(is_long):
            return self.short(x, offset)
        if all(is_long):
            return self.long(x, offset)
        return mx.where(mx.array(is_long)[:, None, None, None], self.long(x, offset), self.short(x, offset))


def with_lengths(forward: Callable[..., mx.array], lengths: Seq[int]) -> Callable[..., mx.array]:
    """`forward` for rows of sequences that have these lengths."""

    def run(*args: Any) -> mx.array:
        token = _lengths.set(lengths)
        try:
            return forward(*args)
        finally:
            _lengths.reset(token)

    return run
