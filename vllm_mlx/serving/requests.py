"""vLLM's requests as the runtime's sequences."""

from vllm.config import ReasoningConfig
from vllm.sampling_params import SamplingParams, SamplingType
from vllm.v1.core.sched.output import NewRequestData

from vllm_mlx.runtime.sequence import SamplingOptions, Sequence
from vllm_mlx.runtime.thinking import Markers, ThinkingBudget
from vllm_mlx.serving.images import to_image


def to_sequence(request: NewRequestData, vocab_size: int, reasoning: ReasoningConfig | None) -> Sequence:
    """A request that was preempted arrives as a new one, with its output so far among the tokens."""
    extras = (request.pooling_params and request.pooling_params.extra_kwargs) or {}
    return Sequence(
        id=request.req_id,
        tokens=list(request.prefill_token_ids),
        prompt_length=request.prompt_len,
        block_tables=[list(blocks) for blocks in request.block_ids],
        num_computed_tokens=request.num_computed_tokens,
        options=_to_options(request.sampling_params, vocab_size),
        images=tuple(map(to_image, request.mm_features)),
        lora=request.lora_request and request.lora_request.lora,
        second_segment=range(*extras.get("compressed_token_type_ids", (0, 0))),
        thinking=_to_thinking_budget(request.sampling_params, reasoning),
    )


def _to_thinking_budget(params: SamplingParams | None, config: ReasoningConfig) -> ThinkingBudget | None:
    """vLLM has refused a budget if the engine knows no markers."""
    if params is None or params.thinking_token_budget is None:
        return None
    markers = Markers(
        start=tuple(config.reasoning_start_token_ids),
        end=tuple(config.natural_reasoning_end_token_ids),
        forced_end=tuple(config.reasoning_end_token_ids),
    )
    return ThinkingBudget(params.thinking_token_budget, markers)


def _to_options(params: SamplingParams | None, vocab_size: int) -> SamplingOptions:
    if params is None:  # a request for an embedding
        return SamplingOptions()
    return SamplingOptions(
        temperature=0.0 if params.sampling_type == SamplingType.GREEDY else params.temperature,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_tokens=tuple(params.allowed_token_ids) if params.allowed_token_ids else None,
        bad_words=tuple(map(tuple, params.bad_words_token_ids or ())),
        min_tokens=params.min_tokens,
        max_tokens=params.max_tokens,
        stop_tokens=tuple(params.all_stop_token_ids),
        logprobs=vocab_size if params.logprobs == -1 else params.logprobs,
        logprob_tokens=tuple(params.logprob_token_ids or ()),
        prompt_logprobs=vocab_size if params.prompt_logprobs == -1 else params.prompt_logprobs,
        prompt_logprobs_start=params.prompt_logprob_start or 0,
    )
