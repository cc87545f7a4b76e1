"""The runtime's steps as vLLM's outputs."""

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_mlx.runtime.runner import StepOutput
from vllm_mlx.serving.scheduler import FailedStep, is_out_of_memory


class PendingOutput(AsyncModelRunnerOutput):
    """vLLM reads this after it has scheduled the next step, perhaps in another thread."""

    def __init__(self, step: StepOutput, scheduled: list[str], may_fail: bool) -> None:
        self._step = step
        self._scheduled = scheduled
        self._may_fail = may_fail

    def get_output(self) -> ModelRunnerOutput:
        try:
            return self._wait()
        except Exception as error:  # a GPU can run out of memory after the step was queued
            if not (is_out_of_memory(error) and self._may_fail):
                raise
            return FailedStep(self._scheduled, reason=repr(error))

    def _wait(self) -> ModelRunnerOutput:
        step = self._step
        # Sampled rows come first, in the order of their logprobs. A partial prefill yields no token.
        # vLLM looks up only the requests that it scheduled, so rows that have left do no harm.
        tokens = {row.id: sampled for row, sampled in zip(step.rows, step.tokens(), strict=True)}
        tokens |= {request: [] for request in self._scheduled if request not in tokens}
        # vLLM would count every place that it reserved as a drafted token.
        drafted = [*map(len, step.drafts), *[0] * (len(tokens) - len(step.drafts))]
        logprobs = None
        if step.logprobs is not None:
            firsts = list(range(0, len(tokens) * step.width, step.width))
            logprobs = LogprobsLists(*map(np.array, step.logprobs), cu_num_generated_tokens=firsts)
        return ModelRunnerOutput(
            req_ids=list(tokens),
            sampled_token_ids=list(tokens.values()),
            logprobs=logprobs,
            num_drafted_tokens_per_req=drafted,
            num_verified_tokens_per_req=drafted,
            prompt_logprobs_dict={
                request: LogprobsTensors(*(torch.from_numpy(np.array(part)) for part in scores))
                for request, scores in step.prompt_logprobs.items()
            },
        )

    def get_kv_connector_output(self) -> None:
        """KV connectors are refused at start."""
