"""Qwen3-VL: a token has three positions (M-RoPE), and the first layers add further features."""

from collections.abc import Mapping
from collections.abc import Sequence as Seq
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from vllm_mlx.runtime.sequence import Span
from vllm_mlx.runtime.vision.adapter import Adapter, Features, Tower


class Qwen3VL(Adapter):
    @staticmethod
    def configure(config: dict[str, Any]) -> None:
        text, vision = config["text_config"], config["vision_config"]
        # Unscaled, they would be left out, and the model would fall back on sections of its own.
        text["rope_scaling"] = {"mrope_section": [24, 20, 20]} | text["rope_parameters"]
        text["tie_word_embeddings"] = config["tie_word_embeddings"]  # the one that transformers goes by
        vision["model_type"] = config["model_type"]

    @property
    def levels(self) -> int:
        return 1 + len(self.model.config.vision_config.deepstack_visual_indexes)

    @staticmethod
    def count_features(config: Any, inputs: Mapping[str, Any]) -> int | None:
        vision, (frames, rows, columns) = config.vision_config, inputs["image_grid_thw"].tolist()
        merge = vision.spatial_merge_size
        patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        fits = tuple(inputs["pixel_values"].shape) == (rows * columns, patch) and frames == 1
        return rows * columns // merge**2 if fits and rows % merge == columns % merge == 0 else None

    def encode(self, inputs: Mapping[str, Any]) -> mx.array:
        pixels, grid = mx.array(inputs["pixel_values"]), mx.array([inputs["image_grid_thw"].tolist()])
        features, deeper = self.model.vision_tower(pixels.astype(self.dtype), grid)
        return mx.stack([features, *deeper])

    def tower(self, tokens: int) -> Tower:
        vision = self.model.config.vision_config
        patches = tokens * vision.spatial_merge_size**2
        is_fused = mx.default_device() == mx.gpu and (mx.metal.is_available() or self.dtype != mx.float32)
        pixels = vision.temporal_patch_size * vision.patch_size**2
        return Tower(vision.hidden_size, vision.num_heads, patches, pixels, 0 if is_fused else patches)

    def inputs_for(self, spans: Seq[Span], encoded: dict[str, mx.array]) -> dict[str, Any]:
        inputs = super().inputs_for(spans, encoded)
        # Past their images, rows keep one shift for every token to come.
        width = inputs["features"].mask.shape[1] if inputs else 1
        return inputs | {"shifts": mx.array(np.stack([self._shifts(span, width) for span in spans], axis=1))}

    def _shifts(self, span: Span, width: int) -> NDArray[np.int32]:
        """What turns each token's index into its positions in time, height and width."""
        shifts = np.zeros((3, width), np.int32)
        merge = self.model.config.vision_config.spatial_merge_size
        for image in span.images:
            _, rows, columns = (side // merge for side in image.inputs["image_grid_thw"].tolist())
            index = np.arange(span.start, span.start + width) - image.places[0]
            inside = np.stack([0 * index, *np.divmod(index, columns)]) - index
            after = max(rows, columns) - rows * columns
            shifts += np.where(index < 0, 0, np.where(index < rows * columns, inside, after))
        return shifts

    def __call__(
        self, tokens: mx.array, cache: list[Any], features: Features | None = None, shifts: mx.array | int = 0
    ) -> Any:
        rows, count = tokens.shape
        start = next(layer.offset for layer in cache if hasattr(layer, "offset"))
        indices = mx.array(start).reshape(-1, 1) + mx.arange(count)
        deeper = {}
        if features and self.levels > 1:
            deeper = {"visual_pos_masks": features.mask, "deepstack_visual_embeds": list(features.values[1:])}
        for layer in cache:
            # Without these, the model waits for the device to learn the longest row, and cuts our mask there.
            if isinstance(getattr(layer, "offset", None), mx.array):
                layer._idx, layer.left_padding = layer.keys.shape[2], None
        return self.model.language_model(
            tokens,
            inputs_embeds=self.embed(tokens, features),
            cache=cache,
            # Always given: the model would otherwise go by the last prompt that it saw.
            position_ids=mx.broadcast_to(indices + shifts, (3, rows, count)),
            **deeper,
        ).logits
