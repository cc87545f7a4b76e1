"""Sliding windows for the families in which mlx-lm has none, such as Mistral and Gemma 2."""

import functools
import inspect
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from vllm_mlx.runtime.loading import UnsupportedModelError, family
from vllm_mlx.serving.fidelity.layers import replace_call
from vllm_mlx.serving.fidelity.reference import declared_fields, modeling_code


def honour_windows(module: Any, config: Any, max_length: int) -> None:
    """Give each layer the window that transformers gives it, if a sequence can outgrow that."""
    caches = make_prompt_cache(module)
    own = [cache.max_size if isinstance(cache, RotatingKVCache) else None for cache in caches]
    wanted = _windows(config, len(caches))
    if any(own):
        # In some families, the kind of a layer also decides whether it has RoPE.
        # --disable-sliding-window leaves `wanted` empty, and limits the length to the window.
        is_unused = not any(wanted) and min(filter(None, own)) >= max_length
        if own != wanted and not is_unused and modeling_code(config) is not None:
            raise UnsupportedModelError(
                f"mlx-lm's {family(module)} model cannot follow this checkpoint's layer_types and "
                f"sliding_window: its layers have the windows {own}, not {wanted}."
            )
        return
    window = max(filter(None, wanted), default=0)
    # A family with a cache class of its own is refused later, for that.
    is_foreign = any(type(cache).__module__ != KVCache.__module__ for cache in caches)
    if is_foreign or not 0 < window < max_length:
        return
    if any(type(cache) is not KVCache for cache in caches):
        raise UnsupportedModelError(
            f"mlx-lm's {family(module)} model ignores sliding_window. Add --max-model-len {window}."
        )
    module.make_cache = functools.partial(_make_cache, wanted)
    for layer, size in zip(module.layers, wanted, strict=True):
        _mask_by_own_cache(layer, size)


def _windows(config: Any, layers: int) -> list[int | None]:
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    code = modeling_code(config)
    if code is not None:
        declared = declared_fields(config)
        # Nemotron-H has the field, and its model never reads it.
        is_read = "sliding_window" in declared and "sliding_window" in inspect.getsource(code)
        window = window if is_read else None
        kinds = kinds if "layer_types" in declared else None
    elif not getattr(config, "use_sliding_window", True):
        window = None
    if not kinds:
        return [window] * layers
    return [window if kind == "sliding_attention" else None for kind in kinds[:layers]]


def _make_cache(windows: list[int | None]) -> list[Any]:
    return [RotatingKVCache(window) if window else KVCache() for window in windows]


def _mask_by_own_cache(layer: Any, window: int | None) -> None:
    """The model makes one mask, from its first layer's cache, and hands that to every layer."""
    stock_call = type(layer).__call__
    signature = inspect.signature(stock_call)

    def call(layer: Any, x: mx.array, *args: Any, **named: Any) -> Any:
        bound = signature.bind(layer, x, *args, **named)
        given = bound.arguments
        as_array = isinstance(given.get("mask"), mx.array)
        given["mask"] = create_attention_mask(x, given.get("cache"), window, as_array)
        return stock_call(*bound.args, **bound.kwargs)

    replace_call(layer, call)
