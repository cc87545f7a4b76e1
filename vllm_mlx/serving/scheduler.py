"""Serving on after a step for which MLX could not allocate memory.

Such a step leaves the KV cache half written, and vLLM's scheduler has no way to hear of it. Ours fails the
step's requests, forgets every cached block, and has the worker start a new pool. Other running requests are
computed again, as after a preemption. It also makes the preemptions that LongRoPE needs.
"""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_mlx.serving import long_rope

logger = init_logger(f"vllm.{__name__}")

# MLX raises a plain RuntimeError: from its allocators, from a Metal command buffer, or from CUDA.
_OUT_OF_MEMORY = re.compile(r"malloc\]|insufficient memory|out ?of ?memory", re.IGNORECASE)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@dataclass
class FailedStep(ModelRunnerOutput):
    reason: str | None = None


def pool_number(step: SchedulerOutput) -> int | None:
    """How many pools were given up before this step was scheduled. None under a scheduler of the user's."""
    return getattr(step, "mlx_pool_number", None)


class MLXScheduler(Scheduler):
    _pool_number = 0

    def add_request(self, request: Request) -> None:
        if self._original_length:
            long_rope.mark(request)
        super().add_request(request)

    @cached_property
    def _original_length(self) -> int | None:
        return long_rope.original_length(self.vllm_config)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._original_length:
            long_rope.switch_tables(self, self._original_length)
        step = super().schedule(*args, **kwargs)
        step.mlx_pool_number = self._pool_number
        return step

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        # A step that was queued behind the failed one fails too, but its requests are preempted by now.
        if not isinstance(output, FailedStep) or pool_number(step) != self._pool_number:
            return super().update_from_output(step, output)
        # A request that waits for more streamed input holds blocks, and cannot be preempted.
        paused = RequestStatus.WAITING_FOR_STREAMING_REQ
        failed = {key for key, request in self.requests.items() if request.status == paused}
        error = RequestError("out_of_memory", f"MLX ran out of memory: {output.reason}", retryable=True)
        logger.error("%s. The step's requests fail, and the KV cache starts empty.", error.message)
        # vLLM ends the requests in this table with their errors, whatever put them there.
        self.grammar_compile_error_reqs.update(dict.fromkeys(failed.union(step.num_scheduled_tokens), error))
        outputs = super().update_from_output(step, output)
        self.reset_prefix_cache(reset_running_requests=True)
        self._pool_number += 1
        return outputs


class MLXAsyncScheduler(MLXScheduler, AsyncScheduler):
    pass


def install(config: VllmConfig) -> None:
    """Use our scheduler, unless the user or the model has chosen another."""
    options = config.scheduler_config
    if options.scheduler_cls is None:
        chosen = MLXAsyncScheduler if options.async_scheduling else MLXScheduler
        options.scheduler_cls = f"{__name__}.{chosen.__name__}"


def _is_not_about_ours(record: logging.LogRecord) -> bool:
    """vLLM warns that a custom scheduler may be slow or may not fit its version. Ours is tested with it."""
    return __name__ not in record.getMessage()


# On import, since a spawned engine makes its scheduler before it calls `install`.
logging.getLogger("vllm.config.scheduler").addFilter(_is_not_about_ours)
