"""SmolVLM and Idefics3: square tiles, each encoded alone, before a plain Llama."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from vllm_mlx.runtime.vision.adapter import Adapter, Tower


class Idefics3(Adapter):
    @staticmethod
    def configure(config: dict[str, Any]) -> None:
        if config["text_config"].get("rope_scaling"):
            raise ValueError("it would ignore the model's rope_scaling")

    @property
    def embedding(self) -> Any:
        return self.model.language_model.embed_tokens

    @staticmethod
    def count_features(config: Any, inputs: Mapping[str, Any]) -> int | None:
        vision, (tiles, *tile) = config.vision_config, inputs["pixel_values"].shape
        side = tile[-1]
        features, rest = divmod(side // vision.patch_size, config.scale_factor)
        # A larger tile would work, but its attention is beyond the memory budget.
        fits = tile == [vision.num_channels, side, side] and side <= vision.image_size and not rest
        return tiles * features**2 if fits and "pixel_attention_mask" in inputs else None

    def encode(self, inputs: Mapping[str, Any]) -> mx.array:
        pixels = mx.array(inputs["pixel_values"]).astype(self.dtype).transpose(0, 2, 3, 1)
        patch = self.model.config.vision_config.patch_size
        # Padding lies to the right and below, so a patch's first pixel says whether it has any real one.
        side = pixels.shape[1] // patch * patch
        is_real = mx.array(inputs["pixel_attention_mask"][:, :side:patch, :side:patch] != 0)
        hidden, *_ = self.model.vision_model(pixels, patch_attention_mask=is_real)
        features: mx.array = self.model.connector(hidden).flatten(0, 1)[None]
        return features

    def tower(self, tokens: int) -> Tower:
        config, vision = self.model.config, self.model.config.vision_config
        tile = (vision.image_size // vision.patch_size) ** 2
        patches = tokens * config.scale_factor**2
        return Tower(vision.hidden_size, vision.num_attention_heads, patches, vision.patch_size**2, tile)
