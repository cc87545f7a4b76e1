"""A device as the measuring code sees it: its memory, its streams and MLX's settings for it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from pytest_mlx.files import MIB
from pytest_mlx.hardware import HardwareInfo, available_memory_bytes
from pytest_mlx.hardware.info import GIB
from pytest_mlx.measure.graph import pending_arrays
from pytest_mlx.measure.intercept import EVALUATING, intercepted, leaves

# Two inputs and three outputs in flight then stay under a quarter of the memory.
_MEMORY_PER_ARRAY = 26
_LARGEST_ARRAY_BYTES = {"gpu": 4 * GIB, "cpu": 256 * MIB}
_SMALLEST_ARRAY_BYTES = 64 * MIB
_CUDA_STREAMS = 2  # one stream leaves the card idle between two kernels
_threads = threading.local()


class CannotMeasureError(RuntimeError):
    """This machine cannot run a measurement as it is defined; the message says why."""


@dataclass(frozen=True)
class Target:
    hardware: HardwareInfo
    name: str  # "gpu" or "cpu"

    @property
    def device(self) -> mx.Device:
        return mx.Device(mx.gpu if self.name == "gpu" else mx.cpu)

    @property
    def discrete(self) -> bool:
        """Whether it has a memory of its own."""
        return self.name == "gpu" and self.hardware.backend == "cuda"

    @property
    def memory_bytes(self) -> int:
        memory_gb = self.hardware.gpu_memory_gb if self.discrete else self.hardware.total_memory_gb
        if memory_gb is None:
            raise CannotMeasureError("the size of this machine's memory could not be read")
        return int(memory_gb * GIB)

    @property
    def array_bytes(self) -> int:
        """The size of a large array. What is free right now has no say, so that runs stay comparable."""
        share = min(self.memory_bytes // _MEMORY_PER_ARRAY, _LARGEST_ARRAY_BYTES[self.name])
        if share < _SMALLEST_ARRAY_BYTES:
            raise CannotMeasureError(
                f"arrays beyond the caches need {_SMALLEST_ARRAY_BYTES * _MEMORY_PER_ARRAY / GIB:.2f} GiB "
                f"of memory in all; this machine has {self.memory_bytes / GIB:.2f} GiB"
            )
        return 1 << (share.bit_length() - 1)

    def streams(self) -> list[mx.Stream]:
        """Enough to fill the device: a CPU stream is one thread."""
        if self.name == "gpu" and not self.discrete:
            return [mx.default_stream(self.device)]
        # MLX never frees a stream, and one works only in the thread that made it.
        pool: list[mx.Stream] = vars(_threads).setdefault(self.name, [])
        count = _CUDA_STREAMS if self.discrete else self.hardware.cpu_cores or 1
        pool += [mx.new_stream(self.device) for _ in range(count - len(pool))]
        return pool[:count]

    def free_bytes(self) -> int:
        if self.discrete:
            return int(mx.device_info(self.device)["free_memory"]) + mx.get_cache_memory()
        # What macOS calls available leaves out file caches that it would give up at once.
        if self.hardware.max_working_set_gb:
            return int(self.hardware.max_working_set_gb * GIB) - mx.get_active_memory()
        return available_memory_bytes() + mx.get_cache_memory()

    def check_room(self, needed_bytes: int) -> None:
        """Raise MemoryError for arrays that cannot fit, on which MLX would crash the process."""
        if self.hardware.total_memory_gb and needed_bytes > (
            room := self.memory_bytes - mx.get_active_memory()
        ):
            raise MemoryError(
                f"these arrays need {needed_bytes / GIB:.1f} GiB, and {room / GIB:.1f} GiB are left. "
                'With --mlx-estimate="M3 Max 64GB", or another Mac, they are judged without being computed'
            )

    def require_free(self, needed_bytes: int) -> None:
        if (free := self.free_bytes()) < needed_bytes:
            raise CannotMeasureError(
                f"needs {needed_bytes / GIB:.2f} GiB of free memory, and {max(free, 0) / GIB:.2f} GiB "
                "is free right now; smaller arrays would not be comparable with other runs"
            )


@contextlib.contextmanager
def refusing_over(target: Target) -> Iterator[None]:
    """Check the room for each large evaluation."""

    def hook(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if id(function) in EVALUATING:
            arrays = leaves([args, kwargs])
            if sum(one.nbytes for one in arrays) > _LARGEST_ARRAY_BYTES["cpu"]:
                target.check_room(sum({id(one): one.nbytes for one in pending_arrays(arrays)}.values()))
        return call(function, args, kwargs)

    with intercepted(hook):
        yield


def default_device_name() -> str:
    return "gpu" if mx.default_device().type == mx.gpu else "cpu"


@contextlib.contextmanager
def settings_kept() -> Iterator[None]:
    """Whatever happens inside, MLX's default device, default streams and limits are restored."""
    with contextlib.ExitStack() as stack:
        stack.callback(mx.set_default_device, mx.default_device())
        for device in filter(mx.device_count, (mx.cpu, mx.gpu)):
            stack.callback(mx.set_default_stream, mx.default_stream(device))
        # Only the setters tell the limits. Each is given a value that frees nothing, or else its default.
        setters = {mx.set_cache_limit: 2**62, mx.set_memory_limit: 2**62, mx.set_wired_limit: 0}
        for setter, harmless in setters.items():
            limit = setter(harmless)
            setter(limit)
            stack.callback(setter, limit)
        yield


@contextlib.contextmanager
def measuring_on(target: Target) -> Iterator[None]:
    with settings_kept():
        mx.set_default_device(target.device)
        # The CPU build keeps only 32 MiB of freed buffers, so that a larger output would time page faults.
        wanted = int((target.hardware.total_memory_gb or 0) * GIB) // 4
        mx.set_cache_limit(max(wanted, mx.set_cache_limit(wanted)))
        try:
            yield
        finally:
            mx.clear_cache()
