"""Which rows share a pass. Plain functions of lengths and block numbers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vllm_mlx.runtime.sequence import Sequence


@dataclass(frozen=True)
class Piece:
    """The tokens from `start` up to `end` of a sequence, to be prefilled in one pass."""

    sequence: Sequence
    start: int
    end: int
    scored: bool = False  # its prompt logprobs are wanted

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class PrefillLimits:
    tokens: int  # in one pass, padding included
    padding: int  # the padded tokens that cost as much as another pass
    context: int  # rows x columns in one pass


def prefill_passes(pieces: Iterable[Piece], block_size: int, limits: PrefillLimits) -> Iterator[list[Piece]]:
    """Pieces, given in the scheduler's order, as passes in an order that is safe to run.

    A piece may read blocks that an earlier one writes, and so runs in a later wave. Rows of one pass start
    at the same position: padding then needs no mask, since no real token attends to what follows it.
    """
    written_in: dict[int, int] = {}
    alike = defaultdict(list)
    for piece in pieces:
        blocks = piece.sequence.blocks
        read = blocks[: -(-piece.start // block_size)]
        wave = 1 + max((written_in.get(block, 0) for block in read), default=0)
        written_in.update(
            dict.fromkeys(blocks[piece.start // block_size : -(-piece.end // block_size)], wave)
        )
        alike[wave, piece.start].append(piece)
    for key in sorted(alike):
        yield from _by_size(alike[key], limits)


def _by_size(pieces: list[Piece], limits: PrefillLimits) -> Iterator[list[Piece]]:
    yield from ([piece] for piece in pieces if piece.scored)
    rows: list[Piece] = []
    padding = 0
    for piece in sorted((piece for piece in pieces if not piece.scored), key=lambda piece: -piece.size):
        if rows:
            longest, count = rows[0], len(rows) + 1
            padding += longest.size - piece.size
            too_large = count * longest.size > limits.tokens or count * longest.end > limits.context
            if too_large or padding > limits.padding:
                yield rows
                rows, padding = [], 0
        rows.append(piece)
    if rows:
        yield rows


def decode_groups(sequences: Iterable[Sequence], padding: int, context: int) -> list[list[Sequence]]:
    """Rows of similar length, longest first, so that one long row does not make all the others as wide.

    A group ends when splitting off the rest saves more than `padding` tokens, or at `context` tokens.
    """
    ordered = sorted(sequences, key=lambda sequence: -sequence.length)
    groups: list[list[Sequence]] = []
    width = 0
    for index, sequence in enumerate(ordered):
        saved = (width - sequence.length) * (len(ordered) - index)
        if not groups or saved > padding or (len(groups[-1]) + 1) * width > context:
            groups.append([])
            width = sequence.length
        groups[-1].append(sequence)
    return groups
