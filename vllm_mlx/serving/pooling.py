"""Which embedding models, rerankers and options are served."""

import functools
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams

from vllm_mlx.runtime.backbones import CLASSIFIERS, DECODERS, ENCODERS
from vllm_mlx.runtime.embedding import ENCODER_STEP_TOKENS
from vllm_mlx.runtime.vlm_import import require_mlx_vlm
from vllm_mlx.serving.sentence_transformers import check_modules


@functools.cache
def register_step_size() -> None:
    """vLLM's default step suits a decoder, whose running requests wait for each prefill."""
    from vllm.engine.arg_utils import EngineArgs

    stock = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args

    def set_defaults(options: Any, usage: Any, model: ModelConfig, *args: Any, **kwargs: Any) -> None:
        if options.max_num_batched_tokens is None and model.architectures[0] in ENCODERS:
            options.max_num_batched_tokens = max(ENCODER_STEP_TOKENS, model.max_model_len)
        stock(options, usage, model, *args, **kwargs)

    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = set_defaults


def check_model(config: VllmConfig) -> None:
    model, pooler = config.model_config, config.model_config.pooler_config
    name = model.architectures[0]
    if name not in DECODERS and name not in ENCODERS:
        embedders = ", ".join(sorted({*DECODERS, *ENCODERS} - {*CLASSIFIERS}))
        raise ValueError(
            f"{model.model} is a {name}. On MLX, embeddings come from {embedders}; "
            f"scores come from {', '.join(CLASSIFIERS)}."
        )
    task = "classify" if name in CLASSIFIERS else "embed"
    for asked in (model.convert_type, pooler.task):
        if asked not in (None, "none", task):
            raise ValueError(f"For a {name}, MLX supports only {task}, not {asked}.")
    if task == "classify" and pooler.seq_pooling_type != "CLS":
        raise ValueError(f"A {name} needs CLS pooling, not {pooler.seq_pooling_type}.")
    if name in ENCODERS:
        require_mlx_vlm(name)
        if (positions := getattr(model.hf_config, "position_embedding_type", "absolute")) != "absolute":
            raise ValueError(f"{model.model} has {positions} position embeddings, not supported on MLX.")
    elif model.attn_type != "decoder":
        raise ValueError(f"{model.model} is a decoder that attends both ways, which is not supported on MLX.")
    check_modules(model, task)


def encoder_positions(model: ModelConfig) -> int | None:
    """The longest prompt that an encoder has positions for."""
    config, package = model.hf_config, ENCODERS.get(model.architectures[0])
    if package is None:
        return None
    # RoBERTa counts its positions on from the padding token's id.
    unused = 0 if package == "bert" else config.pad_token_id + 1
    return int(config.max_position_embeddings - unused)


def check_request(model: ModelConfig, params: PoolingParams) -> None:
    start, end = (params.extra_kwargs or {}).get("compressed_token_type_ids", (0, 0))
    if start < end and getattr(model.hf_config, "type_vocab_size", 2) < 2:
        raise VLLMValidationError("The tokenizer marks a second segment, and the model has one token type.")


def worker_class(model: ModelConfig) -> str:
    name = model.architectures[0]
    kind = "Classifier" if name in CLASSIFIERS else "Encoder" if name in ENCODERS else "Decoder"
    return f"vllm_mlx.serving.pooling_worker.{kind}Worker"


def unsupported_options(config: VllmConfig) -> dict[str, object]:
    model, scheduler = config.model_config, config.scheduler_config
    is_encoder, pooling = model.architectures[0] in ENCODERS, model.pooler_config.seq_pooling_type
    # A prefix hit leaves out hidden states, and a chunk hides the rest of the prompt from an encoder.
    caches_prefixes = config.cache_config.enable_prefix_caching
    return {
        "--tensor-parallel-size with an embedding model": config.parallel_config.tensor_parallel_size > 1,
        "--speculative-config with an embedding model": config.speculative_config,
        f"--enable-prefix-caching with {pooling} pooling": caches_prefixes and pooling != "LAST",
        "--enable-prefix-caching with an encoder": caches_prefixes and is_encoder,
        "--enable-chunked-prefill with an encoder": is_encoder and scheduler.enable_chunked_prefill,
        "--long-prefill-token-threshold with an encoder": is_encoder
        and scheduler.long_prefill_token_threshold,
    }
