"""Which layers share a block table, and where each layer's part of a block lies in the pool.

A scheduler gives each group of layers its own block table, but draws all block numbers from one range. So
every block must be able to hold any group. The pool is a few slabs, each a 2-D array of equal cells. A block
is a run of cells in every slab, and the groups overlay each other there.
"""

import math
from collections import defaultdict
from collections.abc import Sequence as Seq
from dataclasses import dataclass

import mlx.core as mx

from vllm_mlx.runtime.layers import Layer, LayerShape, StateShape

BLOCK_SIZE = 16
# A state is saved at the end of each block, which costs a step more than a block of keys does.
MIN_RECURRENT_BLOCK_SIZE = 64
STATE_CELL_BYTES = 256


@dataclass(frozen=True)
class Group:
    """Layers that share a block table. Unless they are `recurrent` or have a `window`, no block is freed."""

    layers: tuple[int, ...]
    recurrent: bool = False
    window: int | None = None


@dataclass(frozen=True)
class Place:
    group: int
    slab: int
    offset: int  # in cells, within a block


def preferred_block_size(layers: Seq[Layer]) -> int:
    """Large enough that a block of an attention layer has room for a recurrent layer's state."""
    state_bytes = max((layer.nbytes for layer in layers if isinstance(layer, StateShape)), default=0)
    if not state_bytes:
        return BLOCK_SIZE
    token_bytes = [layer.bytes_per_token for layer in layers if isinstance(layer, LayerShape)]
    tokens = math.ceil(state_bytes / max(token_bytes, default=state_bytes))
    return max(round_up(tokens, BLOCK_SIZE), MIN_RECURRENT_BLOCK_SIZE)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


class Layout:
    """Without `free_windows`, layers with a window keep all their blocks, as other attention layers do."""

    def __init__(self, layers: Seq[Layer], block_size: int | None = None, free_windows: bool = True) -> None:
        self.layers = layers
        self.block_size = block_size or preferred_block_size(layers)
        # Keys and values move in pages, so that a large block does not make every row as wide as itself.
        self.page_size = self.block_size if self.block_size % BLOCK_SIZE else BLOCK_SIZE
        attention = [layer for layer in layers if isinstance(layer, LayerShape)]
        head_bytes = [size * a.dtype.size for a in attention for size in (a.key_size, a.value_size)]
        self.cell_bytes = self.page_size * math.gcd(*head_bytes) or STATE_CELL_BYTES
        dtypes = {layer.dtype for layer in attention}
        dtypes.update(a.dtype for layer in layers if isinstance(layer, StateShape) for a in layer.arrays)
        # As a float of another type, some bit patterns would be NaNs, which a copy need not preserve.
        self.dtype = dtypes.pop() if len(dtypes) == 1 else mx.uint32
        self.groups: list[Group] = []
        self.places: dict[int, Place] = {}
        self.slab_cells: list[int] = []
        self._arrange(free_windows)

    @property
    def block_bytes(self) -> int:
        return sum(self.slab_cells) * self.cell_bytes

    def cells(self, size: int) -> int:
        """The cells that so many bytes take."""
        return math.ceil(size / self.cell_bytes)

    def blocks_needed(self, tokens: int, in_flight: int) -> int:
        """The most blocks that a sequence holds, when `in_flight` of its tokens can be scheduled at once."""

        def needed(group: Group) -> int:
            if group.recurrent:
                return 2  # the state before a step, and after it
            if group.window is None:
                return math.ceil(tokens / self.block_size)
            # A window seldom starts where a block does.
            return math.ceil(min(group.window - 1 + in_flight, tokens) / self.block_size) + 1

        return sum(map(needed, self.groups))

    def _block_cells(self, layer: Layer) -> int:
        if isinstance(layer, StateShape):
            return sum(self.cells(array.nbytes) for array in layer.arrays)
        return self.cells(self.block_size * layer.bytes_per_token)

    def _arrange(self, free_windows: bool) -> None:
        """Full attention takes the most blocks, so its layers fill one. Other kinds are cut up to fit."""
        sizes = [self._block_cells(layer) for layer in self.layers]
        kinds: defaultdict[tuple[bool, int | None], list[int]] = defaultdict(list)
        for index, layer in enumerate(self.layers):
            if isinstance(layer, StateShape):
                kinds[True, None].append(index)
            else:
                kinds[False, layer.window if free_windows else None].append(index)
        packed = {kind: _first_fit(members, sizes) for kind, members in kinds.items()}
        slabs = len(packed.get((False, None)) or min(packed.values(), key=len))
        self.slab_cells = [0] * slabs
        for kind, bins in packed.items():
            for first in range(0, len(bins), slabs):
                members = []
                for slab, indices in enumerate(bins[first : first + slabs]):
                    offset = 0
                    for index in indices:
                        self.places[index] = Place(len(self.groups), slab, offset)
                        offset += sizes[index]
                    self.slab_cells[slab] = max(self.slab_cells[slab], offset)
                    members += indices
                self.groups.append(Group(tuple(members), *kind))


def _first_fit(members: list[int], sizes: list[int]) -> list[list[int]]:
    """Pack layers into bins of the size of the model's largest layer."""
    bins: list[list[int]] = []
    for index in members:
        room = max(sizes) - sizes[index]
        chosen = next((held for held in bins if sum(sizes[other] for other in held) <= room), None)
        if chosen is None:
            bins.append([index])
        else:
            chosen.append(index)
    return bins
