"""Finding out what a model keeps in its cache. Configs say so in many ways, so ask the model.

The passes here are built and never run.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import (
    ArraysCache,
    CacheList,
    ChunkedKVCache,
    KVCache,
    RotatingKVCache,
    make_prompt_cache,
)

from vllm_mlx.runtime.layers import Layer, LayerShape, StateArray, StateShape
from vllm_mlx.runtime.loading import UnsupportedModelError, family

# The model's list of caches: an index into the traced layers for each, or a tuple for a `CacheList`.
Nesting = int | tuple["Nesting", ...]
# Longer than the convolutions that recurrent layers keep the input of.
PROMPT_TOKENS = 9


def trace(module: Any) -> tuple[tuple[Layer, ...], tuple[Nesting, ...], int]:
    """The shape of each cache, how the model nests them, and the size of its vocabulary."""
    name = family(module)
    leaves: list[Any] = []
    nesting = tuple(_flatten(cache, leaves) for cache in make_prompt_cache(module))
    if foreign := {type(cache).__name__ for cache in leaves if not _is_known(cache)}:
        raise UnsupportedModelError(
            f"{name} models keep state in a cache of their own ({', '.join(sorted(foreign))}), "
            "which cannot be stored in blocks."
        )
    # State may differ in type between a prompt and a single token, but must not differ in size.
    views = []
    for lengths in ((PROMPT_TOKENS, 1), (1,)):
        caches, leaves = make_prompt_cache(module), []
        for cache in caches:
            _flatten(cache, leaves)
        windows = _record_windows(leaves)
        for length in lengths:
            logits = module(mx.zeros((2, length), mx.int32), cache=caches)
            views.append([_shape(name, cache, windows) for cache in leaves])
    layers = tuple(_widest(name, shapes) for shapes in zip(*views, strict=True))
    return layers, nesting, logits.shape[-1]


def nest(nesting: tuple[Nesting, ...], caches: list[Any]) -> Iterator[Any]:
    for entry in nesting:
        yield caches[entry] if isinstance(entry, int) else CacheList(*nest(entry, caches))


def _flatten(cache: Any, leaves: list[Any]) -> Nesting:
    if isinstance(cache, CacheList):
        return tuple(_flatten(part, leaves) for part in cache.caches)
    leaves.append(cache)
    return len(leaves) - 1


def _is_known(cache: Any) -> bool:
    if type(cache) is RotatingKVCache:
        return not cache.keep
    return type(cache) in (KVCache, ChunkedKVCache, ArraysCache)


def _record_windows(caches: list[Any]) -> dict[int, int]:
    """For each size of cache, the window that the model goes on to mask. PLaMo 3's is a token wider."""
    windows: dict[int, int] = {}

    def make_mask(cache: Any, tokens: int, window_size: int | None = None, **options: Any) -> Any:
        windows[cache.max_size] = max(windows[cache.max_size], window_size or 0)
        return RotatingKVCache.make_mask(cache, tokens, window_size, **options)

    for cache in caches:
        if isinstance(cache, RotatingKVCache):
            windows[cache.max_size] = cache.max_size
            cache.make_mask = partial(make_mask, cache)
    return windows


def _shape(name: str, cache: Any, windows: dict[int, int]) -> Layer:
    recurrent = isinstance(cache, ArraysCache)
    arrays = cache.cache if recurrent else [cache.keys, cache.values]
    if not all(isinstance(array, mx.array) and array.shape[:1] == (2,) for array in arrays):
        raise UnsupportedModelError(f"{name} models have a cache that does not hold a row for each request.")
    if recurrent:
        return StateShape(tuple(StateArray(tuple(array.shape[1:]), array.dtype) for array in arrays))
    keys, values = arrays
    window = windows[cache.max_size] if isinstance(cache, RotatingKVCache) else None
    return LayerShape(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype, window)


def _widest(name: str, shapes: tuple[Any, ...]) -> Layer:
    if isinstance(shapes[0], LayerShape):
        return shapes[0]
    arrays = []
    for seen in zip(*(shape.arrays for shape in shapes), strict=True):
        if len({array.shape for array in seen}) > 1:
            raise UnsupportedModelError(f"{name} models keep recurrent state whose size is not fixed.")
        arrays.append(max(seen, key=lambda array: array.dtype.size))
    return StateShape(tuple(arrays))
