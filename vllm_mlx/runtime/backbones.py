"""Models that return their last hidden states instead of logits."""

from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx_lm.utils import _get_classes

from vllm_mlx.runtime import encoding
from vllm_mlx.runtime.vlm_import import keeping_auto_processor

# By transformers' class name. Each is tested against it: other classes may pool or attend in their own way.
DECODERS = {
    f"{family}{head}"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
    for head in ("Model", "ForCausalLM")
}
ENCODERS = {"BertModel": "bert", "RobertaModel": "xlm_roberta", "XLMRobertaModel": "xlm_roberta"}
# Encoders with a head that scores the first token's hidden state. A reranker is one with a single label.
CLASSIFIERS = {name.replace("Model", "ForSequenceClassification"): ENCODERS[name] for name in ENCODERS}
ENCODERS |= CLASSIFIERS


def backbone_classes(config: dict[str, Any]) -> tuple[type, type]:
    """The classes of a config's model and of that model's arguments, for `load_weights`."""
    name = config["architectures"][0]
    if name in ENCODERS:
        with keeping_auto_processor():
            package = import_module(f"mlx_vlm.models.{ENCODERS[name]}")
        return (_as_classifier if name in CLASSIFIERS else _as_encoder)(package), package.ModelConfig
    model, arguments = _get_classes(config)
    return _without_head(model), arguments


def _without_head(stock: Any) -> type:
    class Decoder(stock):  # type: ignore[misc]
        __module__ = stock.__module__

        def __init__(self, arguments: Any) -> None:
            super().__init__(arguments)
            self.pop("lm_head", None)

        def __call__(self, tokens: mx.array, cache: list[Any]) -> Any:
            return self.model(tokens, cache=cache)

        def sanitize(self, weights: dict[str, mx.array]) -> Any:
            # Embedding checkpoints mostly hold the inner model alone, whose names lack the prefix.
            inner = {name: value for name, value in weights.items() if not name.startswith("lm_head.")}
            return super().sanitize({f"model.{name.removeprefix('model.')}": inner[name] for name in inner})

    return Decoder


def _as_encoder(package: Any) -> type:
    class Encoder(package.Model):  # type: ignore[misc]
        __module__ = package.Model.__module__

        def __call__(self, tokens: mx.array, cache: list[Any]) -> Any:
            (hidden,) = encoding.encode(self, [encoding.Group(tokens, None, [tokens.shape[1]] * len(tokens))])
            return hidden

        def make_cache(self) -> list[Any]:
            return []

    return Encoder


def _as_classifier(package: Any) -> type:
    class Classifier(_as_encoder(package), package.SequenceClassificationModel):  # type: ignore[misc]
        __module__ = package.Model.__module__

        def classify(self, first_states: mx.array) -> Any:
            """Each row's logits, from the hidden state of its first token."""
            hidden = first_states[:, None]
            return self.classifier(self.pooler(hidden) if "pooler" in self else hidden)

    return Classifier
