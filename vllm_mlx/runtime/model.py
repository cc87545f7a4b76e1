"""Loading an mlx-lm model, and finding out from a traced pass what it keeps in its cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.utils import load_model

from vllm_mlx.runtime import flat_products, grouped_attention
from vllm_mlx.runtime.cache import LayerCache, LayerShape, Positions

QUANTIZATION_GROUP = 64


class UnsupportedModelError(ValueError):
    """The model cannot be served; the message says why."""


@dataclass(frozen=True)
class ServedModel:
    module: Any
    layers: tuple[LayerShape, ...]
    vocab_size: int
    weight_bytes: int
    ragged: bool  # whether one pass can hold rows at different positions

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(layer.bytes_per_token for layer in self.layers)


def load_weights(
    folder: Path,
    dtype: mx.Dtype,
    *,
    bits: int | None = None,
    overrides: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The checkpoint as a lazy module, so that it can be sharded before anything is read.

    With `bits`, a quantized checkpoint must have that width and any other is quantized to it.
    """
    try:
        module, config = load_model(
            folder, lazy=True, model_config=overrides, trust_remote_code=trust_remote_code
        )
    except (ValueError, FileNotFoundError) as error:
        raise UnsupportedModelError(f"mlx-lm cannot load {folder}: {error}") from error
    _cast(module, dtype)
    stored_bits = (config.get("quantization") or {}).get("bits")
    if bits is not None and stored_bits is None:
        _quantize(module, bits)
    elif bits not in (None, stored_bits):
        raise UnsupportedModelError(
            f"{folder} holds {stored_bits}-bit weights, but --quantization asks for {bits}. Leave it out."
        )
    return module


def _cast(module: Any, dtype: mx.Dtype) -> None:
    # Some models name parameters, such as router biases, that must keep their precision.
    may_cast = getattr(module, "cast_predicate", lambda _: True)
    module.load_weights(
        [
            (name, value.astype(dtype))
            for name, value in parameters(module).items()
            if mx.issubdtype(value.dtype, mx.floating) and may_cast(name)
        ],
        strict=False,
    )


def _quantize(module: Any, bits: int) -> None:
    model_choice = getattr(module, "quant_predicate", None) or (lambda *_: True)

    def choose(name: str, layer: Any) -> Any:
        fits = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % QUANTIZATION_GROUP == 0
        return fits and model_choice(name, layer)

    quantize(module, QUANTIZATION_GROUP, bits, class_predicate=choose)


def family(module: Any) -> str:
    return type(module).__module__.rpartition(".")[2]


def parameters(module: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(module.parameters()))


def prepare(module: Any) -> ServedModel:
    """Check that the module can run on a block pool, then bring its weights into memory."""
    layers, vocab_size = _trace_shapes(module)
    grouped_attention.install(module)
    if mx.cuda.is_available():
        flat_products.install(module)
    weights = list(parameters(module).values())
    for weight in weights:
        # One at a time: a cast or a shard then frees its source before the next is read.
        mx.eval(weight)
    mx.clear_cache()
    weight_bytes = sum(weight.nbytes for weight in weights)
    # Two sizes: a model that lays the mask's rows over its heads gets by when the two counts are equal.
    ragged = all(_takes_row_offsets(module, layers, rows) for rows in (2, 3))
    return ServedModel(module, layers, vocab_size, weight_bytes, ragged)


def run_one_token(model: ServedModel) -> None:
    """A pass that touches no pool: it compiles kernels, and shows that the device answers."""
    caches = _blank_caches(model.layers, Positions(0, 1), rows=1)
    mx.eval(model.module(mx.zeros((1, 1), mx.int32), cache=caches))


def _trace_shapes(module: Any) -> tuple[tuple[LayerShape, ...], int]:
    """Configs name heads in many ways, so ask the model. The pass is built and never run."""
    name = family(module)
    caches = make_prompt_cache(module)
    foreign = {type(cache).__name__ for cache in caches if not _is_plain(cache)}
    if foreign:
        raise UnsupportedModelError(
            f"{name} models keep state in {' and '.join(sorted(foreign))}. Only models whose layers all "
            "cache plain keys and values are served: no recurrent, hybrid or chunked caches."
        )
    tokens = mx.zeros((1, 2), mx.int32)
    logits = module(tokens, cache=caches)
    if any(cache.keys is None for cache in caches):
        raise UnsupportedModelError(f"{name} models share a cache between layers, which is not supported.")
    layers = tuple(
        LayerShape(
            heads=cache.keys.shape[1],
            key_size=cache.keys.shape[3],
            value_size=cache.values.shape[3],
            dtype=cache.keys.dtype,
            window=getattr(cache, "max_size", None),
        )
        for cache in caches
    )
    try:
        module(tokens, cache=_blank_caches(layers, Positions(0, 2), rows=1))
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"{name} models need more of a cache than ours offers: {error}"
        ) from error
    return layers, logits.shape[-1]


def _is_plain(cache: Any) -> bool:
    return type(cache) is KVCache or (type(cache) is RotatingKVCache and cache.keep == 0)


def _takes_row_offsets(module: Any, layers: tuple[LayerShape, ...], rows: int) -> bool:
    caches = _blank_caches(layers, Positions(mx.arange(rows), rows), rows)
    try:
        logits = module(mx.zeros((rows, 1), mx.int32), cache=caches)
    except (TypeError, ValueError):
        # The model takes no mask for each row, or does Python arithmetic on its position.
        return False
    return tuple(logits.shape[:2]) == (rows, 1)


def _blank_caches(layers: tuple[LayerShape, ...], positions: Positions, rows: int) -> list[LayerCache]:
    return [LayerCache(layer.zeros(rows, positions.end), positions, layer.window) for layer in layers]
