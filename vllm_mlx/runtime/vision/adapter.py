"""What all families share: an mlx-vlm model, called as the runtime calls those of mlx-lm."""

from collections.abc import Mapping
from collections.abc import Sequence as Seq
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx_lm.models.cache import KVCache

from vllm_mlx.runtime.images import Image
from vllm_mlx.runtime.sequence import Span

# Arrays of the tower's hidden size that a patch has alive in a layer.
PATCH_COPIES = 24
# Unfused attention holds its scores before and after the softmax.
SCORE_COPIES = 2
# Three float32 channels: as they arrive, cast, transposed, and unfolded for the convolution.
PIXEL_BYTES = 3 * 4 * 4
# A CUDA graph spans layers, and keeps all their arrays until it has run.
GRAPH_BYTES = 2**30 if mx.cuda.is_available() else 0


@dataclass(frozen=True)
class Features:
    """The images' part of one pass."""

    mask: mx.array  # by row and token
    values: mx.array  # by level, then for each place in the mask, row by row


@dataclass(frozen=True)
class Tower:
    """The size of the encoder's work on one image."""

    hidden_size: int
    heads: int
    patches: int
    pixels: int  # in a patch
    seen: int  # the patches that each attends to, or 0 if a fused kernel keeps no scores

    def activations(self, itemsize: int) -> int:
        scores = SCORE_COPIES * self.heads * self.seen
        in_a_layer = (PATCH_COPIES * self.hidden_size + scores) * itemsize
        return self.patches * (PIXEL_BYTES * self.pixels + in_a_layer) + GRAPH_BYTES


class Adapter(Module):
    """A family gives `count_features`, `encode` and `tower`, and overrides the rest where it differs."""

    # Whether the tokens of a tile see each other both ways, so that they must share a pass.
    whole_images: ClassVar[bool] = False

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model = model

    @staticmethod
    def configure(config: dict[str, Any]) -> None:
        """Put values where mlx-vlm looks for them. Raise ValueError for any that it would ignore."""

    @staticmethod
    def count_features(config: Any, inputs: Mapping[str, Any]) -> int | None:
        """How many features `encode` makes, or None if it cannot take these shapes.

        `config` is transformers' configuration.
        """
        raise NotImplementedError

    def encode(self, inputs: Mapping[str, Any]) -> mx.array:
        """One image's features, by level, token and channel. Level 0 replaces the tokens' embeddings."""
        raise NotImplementedError

    def tower(self, tokens: int) -> Tower:
        raise NotImplementedError

    @property
    def levels(self) -> int:
        return 1

    @property
    def layers(self) -> Any:
        return self.model.layers

    @property
    def embedding(self) -> Any:
        return self.model.language_model.model.embed_tokens

    @property
    def dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = self.embedding(mx.array([0])).dtype
        return dtype

    def make_cache(self) -> list[Any]:
        return [KVCache() for _ in self.model.layers]

    def __call__(self, tokens: mx.array, cache: list[Any], features: Features | None = None) -> Any:
        embeddings = self.embed(tokens, features)
        return self.model.language_model(tokens, inputs_embeds=embeddings, cache=cache).logits

    def embed(self, tokens: mx.array, features: Features | None) -> mx.array:
        embeddings: mx.array = self.embedding(mx.where(features.mask, 0, tokens) if features else tokens)
        if features:
            embeddings[tuple(map(mx.array, np.nonzero(features.mask)))] = features.values[0]
        return embeddings

    def inputs_for(self, spans: Seq[Span], encoded: dict[str, mx.array]) -> dict[str, Any]:
        """The further arguments of a pass over these spans. An image not yet in `encoded` is added to it."""
        mask = np.zeros((len(spans), max(span.end - span.start for span in spans)), bool)
        parts = []
        for line, span in zip(mask, spans, strict=True):
            for image in span.images:
                part = image.within(span.start, span.end)
                if part.start < part.stop:
                    line[image.places[part] - span.start] = True
                    parts.append(self._features(image, encoded)[:, part])
        return {"features": Features(mx.array(mask), mx.concatenate(parts, axis=1))} if parts else {}

    def _features(self, image: Image, encoded: dict[str, mx.array]) -> mx.array:
        if image.identifier not in encoded:
            # The budget has room for one image's activations: let the one before finish.
            mx.eval(list(encoded.values())[-1:])
            features = self.encode(image.inputs).astype(self.dtype)
            mx.async_eval(features)
            encoded[image.identifier] = features
        return encoded[image.identifier]
