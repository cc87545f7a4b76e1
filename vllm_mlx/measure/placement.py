"""Moving a workload's inputs to other memory while it is measured.

On a CPU, the pages that an array happens to get change its speed by about 3%, for as long as it lives. No
number of rounds averages that out, and the next process gets other pages. Several placements do.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator

import mlx.core as mx

from vllm_mlx.json_file import MIB
from vllm_mlx.measure.device import Target

_SMALLEST_ARRAY_BYTES = MIB
_LARGEST_TOTAL_BYTES = 1024 * MIB  # beyond this, placement averages out within the arrays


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
            spans.append((ctypes.addressof(ctypes.c_char.from_buffer(view)), array.nbytes))
    shared = any(
        start + size > following for (start, size), (following, _) in itertools.pairwise(sorted(spans))
    )
    return [] if shared else large


@contextlib.contextmanager
def moving(arrays: list[mx.array]) -> Iterator[Callable[[], None]]:
    """Each call of what it yields gives the arrays new buffers with the same contents."""
    originals = [one.reshape(one.shape) for one in arrays]

    def move() -> None:
        mx.clear_cache()
        for array in arrays:
            # MLX's own copy shares the buffer.
            array[...] = (_bytes(array) | _bytes(array)).view(array.dtype).reshape(array.shape)
        mx.eval(arrays)

    try:
        yield move
    finally:
        # NumPy may hold a view of the first buffer.
        for array, original in zip(arrays, originals, strict=True):
            if array.shape == original.shape and mx.array_equal(_bytes(array), _bytes(original)):
                array[...] = original
        mx.eval(arrays)


def _bytes(array: mx.array) -> mx.array:
    return array.reshape(-1).view(mx.uint8)
