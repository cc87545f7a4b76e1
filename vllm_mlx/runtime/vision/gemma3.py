"""Gemma 3: the tokens of an image attend to each other both ways."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, RotatingKVCache

from vllm_mlx.runtime.vision.adapter import Adapter, Features, Tower


class Gemma3(Adapter):
    whole_images = True

    @staticmethod
    def configure(config: dict[str, Any]) -> None:
        text = config["text_config"]
        text["rope_global_base_freq"] = text["rope_theta"]
        text["mm_tokens_per_image"] = config["mm_tokens_per_image"]
        if not config.get("tie_word_embeddings", True):
            raise ValueError("it would ignore the model's untied output layer")

    @staticmethod
    def count_features(config: Any, inputs: Mapping[str, Any]) -> int | None:
        vision, (tiles, *tile) = config.vision_config, inputs["pixel_values"].shape
        fits = tile == [vision.num_channels, vision.image_size, vision.image_size]
        return tiles * config.mm_tokens_per_image if fits else None

    def encode(self, inputs: Mapping[str, Any]) -> mx.array:
        pixels, config = mx.array(inputs["pixel_values"]), self.model.config
        tokens = mx.full((1, len(pixels) * config.text_config.mm_tokens_per_image), config.image_token_index)
        features: mx.array = self.model.get_input_embeddings(tokens, pixels).inputs_embeds
        return features

    def tower(self, tokens: int) -> Tower:
        config, vision = self.model.config, self.model.config.vision_config
        tile = (vision.image_size // vision.patch_size) ** 2
        tiles = math.ceil(tokens / config.text_config.mm_tokens_per_image)
        return Tower(vision.hidden_size, vision.num_attention_heads, tiles * tile, vision.patch_size**2, tile)

    def make_cache(self) -> list[Any]:
        window = self.model.config.text_config.sliding_window
        return [
            RotatingKVCache(window) if one.self_attn.is_sliding else KVCache() for one in self.model.layers
        ]

    def __call__(self, tokens: mx.array, cache: list[Any], features: Features | None = None) -> Any:
        embeddings = self.embed(tokens, features)
        if features:
            # The model finds images by their token, which must not count where it stands in a row's text.
            tokens = features.mask * self.model.config.image_token_index
        return self.model.language_model(
            tokens, inputs_embeds=embeddings, cache=cache, has_image_tokens=features is not None
        ).logits
