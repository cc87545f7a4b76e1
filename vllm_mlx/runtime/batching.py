"""Which rows share a pass. Plain functions of lengths and block numbers."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from vllm_mlx.runtime.pool import NULL_BLOCK
from vllm_mlx.runtime.sequence import Sequence

# Whether so many rows of so many tokens fit in the workspace.
Fits = Callable[[int, int], bool]


@dataclass(frozen=True)
class Piece:
    """The tokens from `start` up to `end` of a sequence, to be prefilled in one pass."""

    sequence: Sequence
    start: int
    end: int
    scored: bool = False  # the model's output is wanted for each token
    advances_state: bool = True

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class PrefillLimits:
    tokens: int  # in one pass, padding included
    padding: int  # the padded tokens that cost as much as another pass
    fits: Fits
    cut: bool = False  # cut rows to one size instead of padding them, and let their positions differ
    scores: int = sys.maxsize  # for each attention head: a pass's tokens times its context

    def tokens_at(self, context: int) -> int:
        """The most tokens in a pass whose rows reach this length."""
        return max(min(self.tokens, self.scores // context), 1)


def prefill_passes(pieces: Iterable[Piece], block_size: int, limits: PrefillLimits) -> Iterator[list[Piece]]:
    """Pieces, given in the scheduler's order, as passes in an order that is safe to run.

    Padded rows start at the same position, and need no mask: no real token attends to what follows it.
    """
    for wave in _waves(pieces, block_size):
        yield from ([piece] for piece in wave if piece.scored)
        plain = [piece for piece in wave if not piece.scored]
        for alike in _cut_to_size(plain) if limits.cut else _grouped(plain, lambda piece: piece.start):
            yield from _within_limits(alike, limits)


def _waves(pieces: Iterable[Piece], block_size: int) -> list[list[Piece]]:
    """A piece runs in a later wave than its sequence's last piece, and than any whose blocks it reads."""
    written_in: dict[int | Sequence, int] = {}
    waves = defaultdict(list)
    for piece in pieces:
        tables = piece.sequence.block_tables
        read = [block for table in tables for block in table[: -(-piece.start // block_size)]]
        wave = 1 + max([written_in.get(piece.sequence, 0), *(written_in.get(block, 0) for block in read)])
        written_in[piece.sequence] = wave
        for table in tables:
            written = table[piece.start // block_size : -(-piece.end // block_size)]
            written_in.update((block, wave) for block in written if block != NULL_BLOCK)
        waves[wave].append(piece)
    return [waves[wave] for wave in sorted(waves)]


def _grouped(pieces: list[Piece], key: Callable[[Piece], int]) -> list[list[Piece]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[key(piece)].append(piece)
    return list(groups.values())


def _cut_to_size(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Rows of equal size. Cutting them at powers of two takes a pass for each bit, however many there are."""
    while pieces:
        bits = max(piece.size for piece in pieces).bit_length()
        equals = _grouped(pieces, lambda piece: piece.size)
        if len(equals) <= bits:
            yield from equals
            return
        size = 1 << bits - 1
        yield [replace(piece, end=piece.start + size) for piece in pieces if piece.size >= size]
        rests = (
            replace(piece, start=piece.start + size) if piece.size >= size else piece for piece in pieces
        )
        pieces = [piece for piece in rests if piece.size]


def _within_limits(pieces: list[Piece], limits: PrefillLimits) -> Iterator[list[Piece]]:
    rows: list[Piece] = []
    padding = 0
    for piece in sorted(pieces, key=lambda piece: -piece.end):
        if rows:
            longest, count = rows[0], len(rows) + 1
            padding += longest.size - piece.size
            too_large = count * longest.size > limits.tokens_at(longest.end)
            if too_large or not limits.fits(count, longest.end) or padding > limits.padding:
                yield rows
                rows, padding = [], 0
        rows.append(piece)
    if rows:
        yield rows


def decode_groups(sequences: Iterable[Sequence], padding: int, fits: Fits) -> list[list[Sequence]]:
    """Rows of similar length, longest first, so that one long row does not make all the others as wide.

    A group ends when splitting off the rest saves more than `padding` tokens, or when no more rows fit.
    """
    ordered = sorted(sequences, key=lambda sequence: -sequence.length)
    groups: list[list[Sequence]] = []
    width = 0
    for index, sequence in enumerate(ordered):
        saved = (width - sequence.length) * (len(ordered) - index)
        if not groups or saved > padding or not fits(len(groups[-1]) + 1, width):
            groups.append([])
            width = sequence.length
        groups[-1].append(sequence)
    return groups
