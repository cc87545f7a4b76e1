"""Keeping each request of a LongRoPE model on the table that its length calls for.

The worker chooses by the length that a request has when it arrives. So one that outgrows the original length
is preempted and computed again, as transformers does for Phi-3, and the two kinds share no cached prefix.
"""

import time
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import Request, RequestStatus

from vllm_mlx.serving.fidelity.lengths import switching_length

_SHORT, _LONG = "short:", "long:"


def original_length(config: VllmConfig) -> int | None:
    """The length at which requests change their table, if any can."""
    return switching_length(config.model_config.hf_text_config, config.model_config.max_model_len)


def unsupported_options(config: VllmConfig) -> dict[str, object]:
    original = original_length(config)
    if original is None:
        return {}
    scheduler = config.scheduler_config.scheduler_cls
    reason = f"with LongRoPE's long_factor (--max-model-len {original} avoids it)"
    return {
        f"--speculative-config {reason}": config.speculative_config,
        f"--scheduler-cls {reason}": scheduler and not str(scheduler).startswith(__package__),
    }


def mark(request: Request) -> None:
    """A new request counts as short until it is first scheduled."""
    _salt(request, _SHORT + (request.cache_salt or ""))


def switch_tables(scheduler: Any, original: int) -> None:
    """Call this before each step is scheduled."""
    for request in scheduler.requests.values():
        if request.cache_salt.startswith(_LONG):
            continue
        if request.status == RequestStatus.RUNNING:
            # Its last token may be in flight.
            goes_on = request.num_computed_tokens + 1 < request.num_prompt_tokens + request.max_tokens
            if request.num_computed_tokens < original or not goes_on:
                continue
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
        if request.num_tokens > original:
            _salt(request, _LONG + request.cache_salt)


def _salt(request: Request, salt: str) -> None:
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
