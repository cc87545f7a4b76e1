"""vLLM's side of LoRA: its options, and the adapters that a worker keeps in memory."""

import threading
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from vllm.config import VllmConfig
from vllm.config.lora import LoRAConfig
from vllm.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm.lora.request import LoRARequest

from vllm_mlx.runtime.loading import family
from vllm_mlx.runtime.lora import Lora, find_targets
from vllm_mlx.serving.lora_files import read_lora

# An adapter's id, name and path.
Key = tuple[int, str, str]
CANNOT_BE_LOADED = "cannot be loaded"


class LoadedRequest(LoRARequest):
    """Holds its weights, so a request keeps them to its end whatever happens to the folder or the store."""

    lora: Any = None


class LoraStore:
    """The last `--max-cpu-loras` adapters that were used, and those that requests still hold.

    vLLM does not tell a worker when an adapter is unloaded. Any thread may call these methods.
    """

    def __init__(self, module: Any, options: LoRAConfig) -> None:
        self._family = family(module)
        self._targets = find_targets(module)
        self._options = options
        self._alive: WeakValueDictionary[Key, Lora] = WeakValueDictionary()
        self._kept: dict[Key, Lora] = {}  # the least recently used first
        self._pinned: set[int] = set()
        self._lock = threading.Lock()

    def load(self, request: LoRARequest) -> LoadedRequest:
        """The request with its weights, under a path that differs whenever they do.

        vLLM's prefix cache tells adapters apart by name and path alone.
        """
        key = request.lora_int_id, request.lora_name, request.lora_path
        with self._lock:
            lora = self._alive.get(key)
        if lora is None or request.load_inplace:
            found = self._read(request)
            lora = lora if lora and lora.digest == found.digest else found
        with self._lock:
            self._kept.pop(key, None)
            self._alive[key] = self._kept[key] = lora
            unpinned = [old for old in self._kept if old[0] not in self._pinned]
            for old in unpinned[: max(len(self._kept) - self._options.max_cpu_loras, 0)]:
                del self._kept[old]
        path = f"{request.lora_path}#{lora.digest}"
        return LoadedRequest(request.lora_name, request.lora_int_id, path, lora=lora)

    def _read(self, request: LoRARequest) -> Lora:
        name, path = request.lora_name, str(request.lora_path)
        try:
            folder = _find_folder(path)
            if folder.is_dir():
                return read_lora(folder, self._family, self._targets, self._options)
        except Exception as error:  # whatever is wrong with a user's files, it fails only this adapter
            raise VLLMValidationError(f"The adapter {name} in {path} {CANNOT_BE_LOADED}: {error}") from error
        # The server answers these words with a 404.
        raise VLLMValidationError(str(LoRAAdapterNotFoundError(name, path)))

    def ids(self) -> set[int]:
        with self._lock:
            return {key[0] for key in self._kept}

    def remove(self, lora_id: int) -> bool:
        with self._lock:
            keys = [key for key in self._alive if key[0] == lora_id]
            for key in keys:
                self._alive.pop(key, None)
                self._kept.pop(key, None)
            self._pinned.discard(lora_id)
        return bool(keys)

    def pin(self, lora_id: int) -> bool:
        if lora_id not in self.ids():
            raise ValueError(f"No adapter with the id {lora_id} is loaded.")
        with self._lock:
            self._pinned.add(lora_id)
        return True


def _find_folder(path: str) -> Path:
    """vLLM takes a relative path that does not exist for a name on a model hub."""
    from vllm.lora.utils import get_adapter_absolute_path  # it imports all of vLLM's torch layers

    try:
        return Path(get_adapter_absolute_path(path))
    except Exception as error:
        raise ValueError(f"there is no such folder, and no such download ({error})") from error


def lora_bytes(config: VllmConfig, module: Any) -> int:
    """The most that the kept adapters and a batch's joined copy take: at the highest rank, on every layer."""
    if not (options := config.lora_config):
        return 0
    sizes = sum(target.inputs + target.outputs for target in find_targets(module).values())
    copies = options.max_cpu_loras + (options.max_loras if options.max_loras > 1 else 0)
    return int(copies * options.max_lora_rank * sizes * options.lora_dtype.itemsize)


def unsupported_options(config: VllmConfig) -> dict[str, object]:
    lora, model, parallel = config.lora_config, config.model_config, config.parallel_config
    executor = parallel.distributed_executor_backend
    return {
        "--enable-lora with --tensor-parallel-size": parallel.tensor_parallel_size > 1,
        # A request hands its weights to a worker in the engine's own process.
        f"--enable-lora with --distributed-executor-backend {executor}": parallel.world_size == 1
        and executor != "uni",
        "--enable-lora with an embedding model or a reranker": model.runner_type == "pooling",
        "--lora-dtype other than the model's": lora.lora_dtype != model.dtype,
        "--lora-target-modules": lora.target_modules,
        "--enable-tower-connector-lora": lora.enable_tower_connector_lora,
    }
