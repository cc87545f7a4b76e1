"""The lengths beyond which a model's positions change their meaning, or run out."""

from typing import Any

from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_mlx.serving.pooling import encoder_positions

logger = init_logger(f"vllm.{__name__}")


def limit_length(model: ModelConfig) -> None:
    """Keep sequences within the length at which results are right. vLLM answers a longer one with a 400."""
    longest, reason = longest_sequence(model.hf_text_config)
    if model.runner_type == "pooling" and (positions := encoder_positions(model)):
        longest, reason = positions, "the model has no more positions"
    if longest is None or model.max_model_len <= longest:
        return
    if model.original_max_model_len not in (None, -1):
        raise ValueError(f"--max-model-len can be {longest} at most for {model.model}: {reason}.")
    logger.info("Sequences are limited to %d tokens: %s.", longest, reason)
    model.max_model_len = longest


def switching_length(config: Any, max_length: int) -> int | None:
    """The length beyond which LongRoPE takes its long factors, if a sequence can pass it."""
    for rope in iter_rope_parameters(config):
        if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
            original = int(rope["original_max_position_embeddings"])
            return original if original < max_length else None
    return None


def longest_sequence(config: Any) -> tuple[int | None, str]:
    """The greatest length at which the tokens are transformers', and the reason."""
    for rope in iter_rope_parameters(config):
        kind = rope.get("rope_type")
        if kind == "dynamic":
            reason = "beyond max_position_embeddings, its dynamic rope_type changes with every token"
            return config.max_position_embeddings, reason
        if kind == "longrope" and config.model_type == "phimoe":
            reason = "beyond original_max_position_embeddings, transformers leaves out its long_factor"
            return rope["original_max_position_embeddings"], reason
    return None, ""
