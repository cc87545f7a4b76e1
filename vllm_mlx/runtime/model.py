"""A model that is ready to serve. Every pass goes through here."""

from collections import Counter
from collections.abc import Sequence as Seq
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from vllm_mlx.runtime import fusion, patches, thresholds
from vllm_mlx.runtime.batching import Fits
from vllm_mlx.runtime.cache import Positions
from vllm_mlx.runtime.layers import Layer, LayerShape, StateShape
from vllm_mlx.runtime.loading import UnsupportedModelError, family, parameters
from vllm_mlx.runtime.lora import Joined, with_loras
from vllm_mlx.runtime.passes import Forward
from vllm_mlx.runtime.quantized_cache import quantize_layers
from vllm_mlx.runtime.rope import with_lengths
from vllm_mlx.runtime.sequence import Span
from vllm_mlx.runtime.tracing import Nesting, nest, trace

# What a model raises when it takes no mask for each row, or does Python arithmetic on its position.
_MISFITS = (AttributeError, IndexError, TypeError, ValueError)
# Unfused attention holds its scores as computed, as masked, and after the softmax.
SCORE_COPIES = 3


@dataclass(frozen=True)
class ServedModel:
    module: Any
    layers: tuple[Layer, ...]
    nesting: tuple[Nesting, ...]
    vocab_size: int
    weight_bytes: int
    query_heads: int = 0  # in the widest attention layer; 0 leaves scores out of the budget
    ragged: bool = False  # whether one pass can hold rows at different positions
    encoded_images: dict[str, mx.array] = field(default_factory=dict, compare=False)  # by identifier

    def logits(self, tokens: mx.array, caches: list[Any], **inputs: Any) -> mx.array:
        """Scores of the token after each one, or a backbone's hidden states.

        MLX is lazy: a pass that ignores them computes none.
        """
        with fusion.active():
            logits: mx.array = self.module(tokens, cache=list(nest(self.nesting, caches)), **inputs)
        return logits

    def forward(self, spans: Seq[Span], joined: Joined | None = None) -> Forward:
        """`logits` for rows that begin with these spans, each with its images and its LoRA adapter."""
        forward: Forward = self.logits
        if any(span.images for span in spans):
            forward = partial(self.logits, **self.module.inputs_for(spans, self.encoded_images))
        forward = with_lengths(forward, [span.arrival_length for span in spans])
        return with_loras(forward, [span.lora for span in spans], joined)

    @cached_property
    def state_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers if isinstance(layer, StateShape))

    @property
    def recurrent(self) -> bool:
        return self.state_bytes > 0

    @property
    def kv_bytes_per_token(self) -> int:
        return self._token_bytes_by_window.total()

    @cached_property
    def score_bytes(self) -> int:
        """What attention may hold for each query and key.

        A fused kernel holds nothing, but MLX has none for a CPU, or for some head sizes on Metal.
        """
        sizes = [layer.compute_dtype.size for layer in self.layers if isinstance(layer, LayerShape)]
        return SCORE_COPIES * self.query_heads * max(sizes, default=0)

    def row_bytes(self, length: int, room: int = 0) -> int:
        """The cache of one sequence out of the pool, with `room` for more tokens."""
        # A pass holds the state before it and after it.
        return 2 * self.state_bytes + sum(
            size * (min(length, window or length) + room)
            for window, size in self._token_bytes_by_window.items()
        )

    def fits(self, workspace_bytes: int) -> Fits:
        return lambda rows, length: rows * self.row_bytes(length) <= workspace_bytes

    @cached_property
    def _token_bytes_by_window(self) -> Counter[int | None]:
        sizes: Counter[int | None] = Counter()
        for layer in self.layers:
            if isinstance(layer, LayerShape):
                sizes[layer.window] += layer.bytes_per_token
        return sizes


def prepare(module: Any, query_heads: int = 0, quantize_cache: bool = False) -> ServedModel:
    """Check that the module can run on a block pool, then bring its weights into memory."""
    if mx.default_device() == mx.cpu:
        patches.widen_experts(module)
    weight_bytes = sum(weight.nbytes for weight in parameters(module).values())
    try:
        traced = trace(module)
    except UnsupportedModelError:
        raise
    except _MISFITS as error:
        raise UnsupportedModelError(
            f"mlx-lm's {family(module)} model does not run with this configuration: {error}"
        ) from error
    model = ServedModel(module, *traced, weight_bytes=weight_bytes, query_heads=query_heads)
    try:
        _blank_pass(model, rows=1, tokens=2, start=0)
    except _MISFITS as error:
        raise UnsupportedModelError(
            f"{family(module)} models need more of a cache than ours offers: {error}"
        ) from error
    if quantize_cache:
        model = _with_quantized_cache(model)
    patches.apply(module)
    for weight in parameters(module).values():
        # One at a time: a cast, a shard or a joint then frees its source before the next is read.
        mx.eval(weight)
    mx.clear_cache()
    sizes = (1, 5) if model.recurrent else (1,)
    return replace(model, ragged=all(takes_ragged_rows(model, tokens) for tokens in sizes))


def _with_quantized_cache(model: ServedModel) -> ServedModel:
    """Decoding reads the codes themselves if the model's attention takes them, and else dequantizes."""
    # MLX's CUDA build has no product with sliced or broadcast codes, and says so only when it evaluates one.
    for reads_codes in (False,) if thresholds.device() == "cuda" else (True, False):
        quantized = replace(model, layers=quantize_layers(model.layers, reads_codes))
        try:
            _blank_pass(quantized, rows=1, tokens=2, start=0)
        except _MISFITS as error:
            reason = error
        else:
            return quantized
    raise UnsupportedModelError(
        f"{family(model.module)} models reach into their KV cache, so it cannot be quantized. "
        "Leave out --kv-cache-dtype."
    ) from reason


def run_one_token(model: ServedModel) -> None:
    """A pass that touches no pool: it compiles kernels, and shows that the device answers."""
    mx.eval(_blank_pass(model, rows=1, tokens=1, start=0))


def takes_ragged_rows(model: ServedModel, tokens: int) -> bool:
    """Whether one pass can add so many tokens to rows at different positions."""
    # Two sizes: a model that lays the mask's rows over its heads gets by when the two counts are equal.
    try:
        return all(
            tuple(_blank_pass(model, rows, tokens, mx.arange(rows)).shape[:2]) == (rows, tokens)
            for rows in (2, 3)
        )
    except _MISFITS:
        return False


def _blank_pass(model: ServedModel, rows: int, tokens: int, start: int | mx.array) -> mx.array:
    def blank(layer: Layer) -> Any:
        if isinstance(layer, StateShape):
            return ArraysCache(len(layer.arrays))
        # Ragged rows are narrower in a window, and one mask cannot then serve every layer.
        width = tokens if isinstance(start, int) else tokens + rows + (layer.window is None)
        return layer.cache(
            layer.zeros(rows, width), Positions(start, start, tokens, slice(0, width), layer.window)
        )

    return model.logits(mx.zeros((rows, tokens), mx.int32), [blank(layer) for layer in model.layers])
