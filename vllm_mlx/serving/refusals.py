"""Options that vLLM leaves to the worker and ours does not carry out. Each is an error, never ignored."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_mlx.serving import images, long_rope, loras, pooling
from vllm_mlx.serving.quantization import KV_CACHE_8BIT

_REQUEST_FIELDS = ("prompt_logprob_token_ids", "trace_decode_token_ids")
_LARGEST_INTEGER = 2**63 - 1


def refuse_unsupported_request(inputs: Mapping[str, Any], params: object) -> None:
    """Runs in the server, where an error is a 400. In the worker it would end the engine."""
    if inputs["type"] not in ("token", "multimodal"):
        raise VLLMValidationError(f"Only text, tokens and images are supported on MLX, not {inputs['type']}.")
    if not isinstance(params, SamplingParams):
        return
    if inputs["type"] == "multimodal":
        images.check_request(inputs, params)
    for name in params.__struct_fields__:
        if _is_too_large(getattr(params, name)):
            raise VLLMValidationError(f"{name} takes no integer beyond 64 bits.", parameter=name)
    used = [name for name in _REQUEST_FIELDS if getattr(params, name) is not None]
    if params.watermarking:
        used.append("watermarking")
    if used:
        raise VLLMValidationError(f"{used[0]} is not supported on MLX.", parameter=used[0])


def _is_too_large(value: object) -> bool:
    """Whether it holds an integer that vLLM could not send to the engine."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return any(map(_is_too_large, value))
    return isinstance(value, int) and not -_LARGEST_INTEGER - 1 <= value <= _LARGEST_INTEGER


def refuse_unsupported_config(config: VllmConfig) -> None:
    options = _engine_options(config)
    if config.speculative_config:
        options |= _speculation_options(config.speculative_config) | _limits_below_a_draft(config)
    if config.model_config:
        _refuse_unsupported_model(config.model_config)
        options |= _model_options(config.model_config) | long_rope.unsupported_options(config)
        if config.lora_config:
            options |= loras.unsupported_options(config)
        if config.model_config.supports_multimodal_inputs:
            images.check_model(config)
            options |= images.unsupported_options(config)
        if config.model_config.runner_type == "pooling":
            pooling.check_model(config)
            options |= pooling.unsupported_options(config)
    if used := [option for option, is_used in options.items() if is_used]:
        raise ValueError(f"Not supported on MLX: {', '.join(used)}.")


def _refuse_unsupported_model(model: ModelConfig) -> None:
    if model.is_encoder_decoder:
        problem = "is an encoder-decoder model. Only decoders are supported on MLX"
    elif model.runner_type not in ("generate", "pooling"):
        problem = f"would run with --runner {model.runner_type}, which is not supported on MLX"
    else:
        return
    raise ValueError(f"{model.model} {problem}.")


def _engine_options(config: VllmConfig) -> dict[str, object]:
    cache, parallel, offload = config.cache_config, config.parallel_config, config.offload_config
    executor = parallel.distributed_executor_backend
    return {
        "--diffusion-config": config.diffusion_config,
        "--watermark-config": config.watermark_config,
        "--kv-transfer-config": config.kv_transfer_config,
        "--ec-transfer-config": config.ec_transfer_config,
        "--weight-transfer-config": config.weight_transfer_config,
        "--model-share-config": getattr(config, "model_share_config", None),  # from vLLM 0.36
        "--profiler-config": config.profiler_config.profiler,
        "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
        "--attention-backend": _chosen_backend(config),
        f"--load-format {config.load_config.load_format}": config.load_config.load_format
        not in ("auto", "hf", "safetensors"),
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype
        not in ("auto", KV_CACHE_8BIT, _usual_cache_dtype(config)),
        "--kv-cache-dtype-skip-layers": cache.cache_dtype == KV_CACHE_8BIT
        and cache.kv_cache_dtype_skip_layers,
        "--mamba-cache-dtype": cache.mamba_cache_dtype != "auto",
        f"--mamba-ssm-cache-dtype {cache.mamba_ssm_cache_dtype}": cache.mamba_ssm_cache_dtype
        in ("int8", "fp8"),
        "--use-replayssm": cache.use_replayssm,
        "--kv-offloading-size": cache.kv_offloading_size,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--nnodes with more than one rank on each": 1 < parallel.nnodes < parallel.world_size,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        f"--distributed-executor-backend {executor}": executor in ("ray", "external_launcher"),
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "VLLM_COMPUTE_NANS_IN_LOGITS": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
    }


def _speculation_options(speculation: SpeculativeConfig) -> dict[str, object]:
    method, rejection = speculation.method, speculation.rejection_sample_method
    return {
        f"--speculative-config with the method {method} (only ngram is)": method != "ngram",
        f"--speculative-config with rejection_sample_method {rejection}": rejection != "standard",
        "--speculative-config with enable_adaptive_verification": speculation.enable_adaptive_verification,
        # From vLLM 0.36.
        **{
            f"--speculative-config with {name}": getattr(speculation, name, None)
            for name in ("prefill_skip_draft_verification", "draft_temperature_scale")
        },
    }


def _limits_below_a_draft(config: VllmConfig) -> dict[str, object]:
    """vLLM pads a prompt's last token to a whole draft. With no room for that, it hangs or crashes."""
    scheduler, drafted = config.scheduler_config, config.num_speculative_tokens
    limits = {
        "--max-num-batched-tokens": scheduler.max_num_batched_tokens,
        "--max-num-scheduled-tokens": scheduler.max_num_scheduled_tokens,
        "--long-prefill-token-threshold": scheduler.long_prefill_token_threshold,
    }
    return {
        f"{option} {limit} with {drafted} speculative tokens (it must be larger)": limit and limit <= drafted
        for option, limit in limits.items()
    }


def _usual_cache_dtype(config: VllmConfig) -> str:
    """What vLLM makes of "auto": a checkpoint may suggest FP8, and we then keep the model's own type."""
    return str(resolve_kv_cache_dtype_string("auto", config.model_config))


def _chosen_backend(config: VllmConfig) -> object:
    """The attention back end, unless it is the one that vLLM picks by itself for Gemma 4's head sizes."""
    backend, model = config.attention_config.backend, config.model_config
    is_gemma4 = model and model.hf_config.model_type.startswith("gemma4")
    return None if is_gemma4 and backend == AttentionBackendEnum.TRITON_ATTN else backend


def _model_options(model: ModelConfig) -> dict[str, object]:
    return {
        "--logits-processors": model.logits_processors,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-trace-replay": model.enable_trace_replay,
        "--return-sampling-mask": model.return_sampling_mask,
        "--use-fp64-gumbel": model.use_fp64_gumbel,
        "--quantization-config": model.quantization_config,
        f"--model-impl {model.model_impl}": model.model_impl != "auto",
        "a function as hf_overrides": callable(model.hf_overrides),
    }
