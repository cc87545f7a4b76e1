"""Which embedding models and options are served."""

from vllm.config import ModelConfig, VllmConfig

from vllm_mlx.runtime.backbones import DECODERS, ENCODERS
from vllm_mlx.runtime.vlm_import import require_mlx_vlm


def check_model(config: VllmConfig) -> None:
    model, pooler = config.model_config, config.model_config.pooler_config
    name = model.architectures[0]
    if model.convert_type == "classify" or pooler.task not in (None, "embed"):
        raise ValueError(f"Of the pooling tasks, MLX supports only embed, not {pooler.task or 'classify'}.")
    if name in ENCODERS:
        require_mlx_vlm(name)
        if (positions := getattr(model.hf_config, "position_embedding_type", "absolute")) != "absolute":
            raise ValueError(f"{model.model} has {positions} position embeddings, not supported on MLX.")
    elif name not in DECODERS:
        served = ", ".join(sorted({*DECODERS, *ENCODERS}))
        raise ValueError(f"{model.model} is a {name}. On MLX, embeddings come from {served}.")
    elif model.attn_type != "decoder":
        raise ValueError(f"{model.model} is a decoder that attends both ways, which is not supported on MLX.")


def worker_class(model: ModelConfig) -> str:
    kind = "Encoder" if model.architectures[0] in ENCODERS else "Decoder"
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
