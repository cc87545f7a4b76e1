"""The worker that vLLM's engine drives: a thin adapter to `vllm_mlx.runtime`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from pytest_mlx.hardware.info import GIB
from vllm_mlx.attention import MLXAttentionBackend
from vllm_mlx.distributed import MLXCommunicator
from vllm_mlx.runtime.drafting import NgramDrafter
from vllm_mlx.runtime.layout import Layout
from vllm_mlx.runtime.memory import Budget
from vllm_mlx.runtime.model import ServedModel, prepare, run_one_token
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.runner import Runner
from vllm_mlx.runtime.sampler import SamplerSettings
from vllm_mlx.runtime.sharding import shard
from vllm_mlx.serving import kv_cache, speculation, wiring
from vllm_mlx.serving.budget import plan_budget
from vllm_mlx.serving.checkpoint import load_checkpoint
from vllm_mlx.serving.loras import LoraStore
from vllm_mlx.serving.outputs import PendingOutput
from vllm_mlx.serving.quantization import KV_CACHE_8BIT
from vllm_mlx.serving.ranks import connect
from vllm_mlx.serving.requests import to_sequence
from vllm_mlx.serving.scheduler import FailedStep, is_out_of_memory, pool_number

logger = init_logger(f"vllm.{__name__}")


class MLXWorker(WorkerBase):
    """The methods stand in the order in which the engine first calls them."""

    _communicator: MLXCommunicator | None
    _model: ServedModel
    _drafter: NgramDrafter | None
    _layout: Layout
    _budget: Budget
    _blocks: int
    _seed: int
    _runner: Runner
    _scheduled: list[str]
    loras: LoraStore  # with --enable-lora
    _pool_number: int | None = 0
    _failure: str | None = None  # why the pool is lost, until the scheduler has heard of it

    def init_device(self) -> None:
        self.current_platform.seed_everything(self.model_config.seed)
        if wiring.wires_memory():
            maybe_set_recommended_wired_limit()
        # MLX's CUDA build raises once it has seen many shapes, as a server does in the end.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
        self._communicator = connect(
            self.parallel_config, self.rank, self.local_rank, self.distributed_init_method
        )

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        module = load_checkpoint(self.vllm_config)
        if self._communicator:
            shard(module, self._communicator.group)
        self._model = self._prepare(module)
        self._drafter = speculation.make_drafter(self.vllm_config, self._model)
        self._layout = kv_cache.plan_layout(self.vllm_config, self._model)
        if self.lora_config:
            self.loras = LoraStore(module, self.lora_config)
        self._log_weights()

    def _prepare(self, module: Any) -> ServedModel:
        heads = self.model_config.get_num_attention_heads(self.parallel_config)
        return prepare(module, heads, quantize_cache=self.cache_config.cache_dtype == KV_CACHE_8BIT)

    def _log_weights(self) -> None:
        device = "GPU" if mx.default_device() == mx.gpu else "CPU"
        logger.info("MLX holds %.2f GiB of weights on the %s.", self._model.weight_bytes / GIB, device)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return kv_cache.layer_configs(self._layout)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [MLXAttentionBackend.layout]

    def determine_available_memory(self) -> int:
        self._budget = plan_budget(self.vllm_config, self._model, self._layout, self._communicator)
        pool, workspace = self._budget.pool / GIB, self._budget.workspace / GIB
        logger.info("KV cache: %.2f GiB of blocks, and up to %.2f GiB for decoding rows.", pool, workspace)
        working_set = cast(int | None, mx.device_info().get("max_recommended_working_set_size"))
        if advice := wiring.advice(self._model.weight_bytes + self._budget.pool, working_set):
            logger.info(advice)
        return kv_cache.charged_bytes(self._layout, self._budget.pool // self._layout.block_bytes)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._blocks, self._seed = kv_cache_config.num_blocks, self.model_config.seed
        self._start_runner()

    def _start_runner(self) -> None:
        options, pool = self.model_config, BlockPool(self._layout, self._blocks)
        settings = SamplerSettings(
            report_processed=options.logprobs_mode.startswith("processed"),
            report_logits=options.logprobs_mode.endswith("logits"),
            masked_tokens=tuple(options.masked_token_ids or ()),
        )
        self._runner = Runner(
            self._model,
            pool,
            self._budget.workspace,
            settings,
            self._seed,
            self._drafter,
            options.max_model_len,
        )
        self._budget.set_limits()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        run_one_token(self._model)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        number, previous = pool_number(scheduler_output), self._pool_number
        self._pool_number, self._scheduled = number, list(scheduler_output.num_scheduled_tokens)
        if number and number != previous:
            self._replace_pool()
        if not self._failure:
            with self._noting_lack_of_memory():
                return self._execute(scheduler_output)
        return FailedStep(self._scheduled, reason=self._failure)

    def _execute(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if hasattr(self, "_runner"):  # the engine still reports aborted requests while it sleeps
            self._update_sequences(scheduler_output)
        if not scheduler_output.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._runner.forward(*speculation.split_counts(self.vllm_config, scheduler_output))
        if scheduler_output.has_structured_output_requests:
            self._runner.start_forward()
        return None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> PendingOutput | ModelRunnerOutput:
        if not self._failure:
            masks = speculation.masks_by_request(self.vllm_config, grammar_output)
            with self._noting_lack_of_memory():
                return PendingOutput(self._runner.sample(masks), self._scheduled, self._can_replace_pool)
        return FailedStep(self._scheduled, reason=self._failure)

    @property
    def _can_replace_pool(self) -> bool:
        """Only our scheduler can fail a step. And other ranks would wait for the failed one for ever."""
        return self._pool_number is not None and self._communicator is None

    @contextmanager
    def _noting_lack_of_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (is_out_of_memory(error) and self._can_replace_pool):
                raise
            self._failure = repr(error)

    def _replace_pool(self) -> None:
        self._failure = None
        self.reset_encoder_cache()
        if hasattr(self, "_runner"):
            self.discard(("kv_cache",))
            self.wake_up()

    def _update_sequences(self, step: SchedulerOutput) -> None:
        # vLLM 0.36 asks for a state from inside a chunk only if a layer's spec offers it, and ours do not.
        assert not getattr(step, "mamba_prefill_checkpoints", None)
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._runner.remove(request_id)
        # An image is encoded by the first pass that needs it, which is when the scheduler counts it in.
        for identifier in step.free_encoder_mm_hashes:
            self._model.encoded_images.pop(identifier, None)
        for request in step.scheduled_new_reqs:
            self._runner.add(to_sequence(request, self._model.vocab_size, self.vllm_config.reasoning_config))
        running = step.scheduled_cached_reqs
        for request_id, new_blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if new_blocks:
                self._runner.append_blocks(request_id, new_blocks)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.loras.load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.loras.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self.loras.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self.loras.ids() if self.lora_config else set()

    def sleep(self, level: int = 1) -> None:
        """Give up the pool. At either level the weights stay: unified memory has nowhere else for them."""
        self.discard(("kv_cache",))

    def discard(self, tags: tuple[str, ...]) -> None:
        # The pool is already gone if only the weights were woken since the last sleep.
        if "kv_cache" in tags and hasattr(self, "_runner"):
            del self._runner
            mx.synchronize()
            mx.clear_cache()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if not tags or "kv_cache" in tags:
            self._seed += 1  # or requests without a seed would repeat the draws from before the sleep
            self._start_runner()

    def probe_forward(self) -> str | None:
        try:
            run_one_token(self._model)
        except RuntimeError as error:
            return str(error)
        return None

    def synchronize_device(self) -> None:
        mx.synchronize()

    def get_model(self) -> Any:
        return self._model.module

    def take_draft_token_ids(self) -> DraftTokenIds:
        """With asynchronous scheduling, a grammar asks for the drafts of the step that is under way."""
        drafts: dict[str, list[int]] = {}
        if not self._failure:
            with self._noting_lack_of_memory():
                runner = self._runner
                drafts = runner.drafts if self.scheduler_config.async_scheduling else runner.next_drafts()
        # Copies: vLLM pads and cuts them in place.
        return DraftTokenIds(list(drafts), [list(draft) for draft in drafts.values()])

    def reset_encoder_cache(self) -> None:
        self._model.encoded_images.clear()

    def shutdown(self) -> None:
        # An engine in the caller's process outlives this call, and would keep the pool and the weights.
        for name in ("_runner", "_model", "loras"):
            if hasattr(self, name):
                delattr(self, name)
        mx.clear_cache()
