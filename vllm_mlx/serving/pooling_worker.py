"""The workers for embedding models and rerankers."""

from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.pooler.seqwise import pooler_for_classify, pooler_for_embed
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_mlx.runtime.embedding import Embedder, encoder_limits
from vllm_mlx.runtime.memory import HIDDEN_COPIES
from vllm_mlx.runtime.pool import BlockPool
from vllm_mlx.runtime.prefill import prefill_limits
from vllm_mlx.serving.checkpoint import load_checkpoint
from vllm_mlx.worker import MLXWorker


class DecoderWorker(MLXWorker):
    _runner: Embedder  # type: ignore[assignment]

    def init_device(self) -> None:
        super().init_device()
        self._params: dict[str, PoolingParams] = {}
        self._pooling = self.model_config.pooler_config.seq_pooling_type
        with set_current_vllm_config(self.vllm_config):
            self._head = self._make_head()

    def _make_head(self) -> Any:
        """vLLM's own last steps: sentence-transformers' dense layers, `dimensions` and normalizing."""
        return pooler_for_embed(self.model_config.pooler_config).head

    def _start_runner(self) -> None:
        limits = prefill_limits(self._model, self._budget.workspace)
        self._runner = Embedder(self._model, BlockPool(self._layout, self._blocks), limits, self._pooling)
        self._budget.set_limits()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("embed",)

    def _execute(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        for request_id in scheduler_output.finished_req_ids:
            self._params.pop(request_id, None)
        self._params |= {new.req_id: new.pooling_params for new in scheduler_output.scheduled_new_reqs}
        if hasattr(self, "_runner"):
            self._update_sequences(scheduler_output)
        counts = scheduler_output.num_scheduled_tokens
        if not counts:
            return EMPTY_MODEL_RUNNER_OUTPUT
        vectors = self._finish(*self._runner.embed(counts))
        return ModelRunnerOutput(req_ids=list(counts), pooler_output=[vectors.get(key) for key in counts])

    def _finish(self, finished: list[str], pooled: mx.array) -> dict[str, torch.Tensor]:
        if not finished:
            return {}
        stacked = torch.from_numpy(np.array(self._project(pooled)))
        with torch.no_grad():
            vectors = self._head(
                stacked, SimpleNamespace(pooling_params=[self._params[key] for key in finished])
            )
        return dict(zip(finished, vectors, strict=True))

    def _project(self, vectors: mx.array) -> Any:
        return vectors


class EncoderWorker(DecoderWorker):
    """An encoder keeps nothing between steps, so there is no pool."""

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._model = self._prepare(load_checkpoint(self.vllm_config))
        self._log_weights()

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {}

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._seed = self.model_config.seed
        self._start_runner()

    def _start_runner(self) -> None:
        limits = encoder_limits(self._model.query_heads, self.model_config.dtype.itemsize)
        self._runner = Embedder(self._model, None, limits, self._pooling)
        pass_tokens = self.scheduler_config.max_num_batched_tokens + limits.padding
        hidden_bytes = self.model_config.get_hidden_size() * self.model_config.dtype.itemsize
        mx.set_cache_limit(pass_tokens * HIDDEN_COPIES * hidden_bytes)


class ClassifierWorker(EncoderWorker):
    """The result is a score for each label, not a vector."""

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("classify",)

    def _make_head(self) -> Any:
        """vLLM picks the activation that the checkpoint asks for."""
        return pooler_for_classify(self.model_config.pooler_config).head

    def _project(self, vectors: mx.array) -> Any:
        return self._model.module.classify(vectors)
