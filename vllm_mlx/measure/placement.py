"""Where arrays lie in memory while they are measured.

On a CPU, arrays that lie end to end can compete for the same cache lines. That costs up to 15%, by the luck
of a process's addresses, so no number of rounds averages it out, and new arrays get the addresses that old
ones have freed. Gaps of random size break the pattern, and several placements average out what is left.
"""

import contextlib
import ctypes
import itertools
import mmap
import secrets
from collections.abc import Callable, Collection, Iterator

import mlx.core as mx

from vllm_mlx.json_file import MIB
from vllm_mlx.measure.device import Target

_SMALLEST_ARRAY_BYTES = MIB
_LARGEST_TOTAL_BYTES = 1024 * MIB  # beyond this, placement averages out within the arrays
_GAP_SIZES = 256  # in pages
_MAX_PLUGS = 16
_HEADER_BYTES = 32  # a bytes object is this much larger than its contents


def gap(array_bytes: int) -> bytes:
    """While it is held, the next array of that size starts at a random distance from the one before.

    It is as large as the array, or it would go into some smaller hole. A large one uses no pages.
    """
    # Not `random`, whose state belongs to the user's test.
    return bytes(array_bytes + mmap.PAGESIZE * secrets.randbelow(_GAP_SIZES))


def _plugs(array_bytes: int, avoided: Collection[int]) -> list[bytes]:
    """While they are held, the next array of that size starts on none of those pages (see _page).

    A hole that fits an array but not its gap would otherwise set its place, again and again.
    """
    plugs: list[bytes] = []
    for _ in range(_MAX_PLUGS):
        probe = bytes(array_bytes - _HEADER_BYTES)
        if _page(id(probe)) not in avoided:
            break
        plugs += [probe, gap(array_bytes)]
    return plugs


def _page(address: int) -> int:
    """Its place in the cycle that the gaps cover."""
    return address // mmap.PAGESIZE % _GAP_SIZES


def movable(inputs: list[mx.array], target: Target) -> list[mx.array]:
    """The large inputs; none if copying them could change the work, or if there is no room."""
    large = [one for one in inputs if one.nbytes >= _SMALLEST_ARRAY_BYTES]
    total = sum(one.nbytes for one in large)
    if target.name != "cpu" or not 0 < total <= _LARGEST_TOTAL_BYTES or 4 * total > target.free_bytes():
        return []
    spans = []
    for array in large:
        with memoryview(array) as view:  # type: ignore[arg-type]
            if not view.c_contiguous:  # a copy of a transposed or broadcast array has another layout
                return []
        spans.append((_address(array), array.nbytes))
    shared = any(
        start + size > following for (start, size), (following, _) in itertools.pairwise(sorted(spans))
    )
    return [] if shared else large


@contextlib.contextmanager
def moving(arrays: list[mx.array]) -> Iterator[Callable[[], None]]:
    """Each call of what it yields gives the arrays new buffers with the same contents."""
    originals = [one.reshape(one.shape) for one in arrays]
    gaps: list[bytes] = []
    # For each array, the pages that it has started on, and its distances from the one before.
    seen: list[tuple[set[int], set[int]]] = [(set(), set()) for _ in arrays]

    def move() -> None:
        gaps.clear()
        before = 0
        for array, (pages, distances) in zip(arrays, seen, strict=True):
            mx.clear_cache()
            gaps.append(gap(array.nbytes))
            gaps.extend(_plugs(array.nbytes, pages | {(before + one) % _GAP_SIZES for one in distances}))
            # MLX's own copy shares the buffer.
            array[...] = (_bytes(array) | _bytes(array)).view(array.dtype).reshape(array.shape)
            mx.eval(array)
            page = _page(_address(array))
            pages.add(page)
            distances.add(page - before)
            before = page
        mx.clear_cache()
        gaps.append(gap(max(array.nbytes for array in arrays)))  # before the outputs

    try:
        yield move
    finally:
        # NumPy may hold a view of the first buffer.
        for array, original in zip(arrays, originals, strict=True):
            if array.shape == original.shape and mx.array_equal(_bytes(array), _bytes(original)):
                array[...] = original
        mx.eval(arrays)


def _address(array: mx.array) -> int:
    with memoryview(array) as view:  # type: ignore[arg-type]
        return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _bytes(array: mx.array) -> mx.array:
    return array.reshape(-1).view(mx.uint8)
