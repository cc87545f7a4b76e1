"""Control workloads, which never change: when they slow down, it is the machine.

A neighbour or a hot chip slows each kind of work by a different amount, so there is one of each kind.
Changing one changes every stored ratio to it: give the new one a new name.
"""

from collections.abc import Callable, Iterable

import mlx.core as mx

from vllm_mlx.json_file import MIB
from vllm_mlx.measure.bandwidth import bandwidth_kernel, dispatch_kernel
from vllm_mlx.measure.compute import matmul_kernel, matmul_side
from vllm_mlx.measure.device import CannotMeasureError, Target
from vllm_mlx.measure.kernel import Kernel
from vllm_mlx.measure.timing import Controls
from vllm_mlx.measure.workload import Workload

DISPATCH_OPERATIONS = 64
_FLUSH_BYTES = 256 * MIB


def _memory(target: Target, parallel: bool) -> Kernel:
    size = target.array_bytes // 8
    return bandwidth_kernel("add", target, size, parallel=parallel)


_CONTROLS: dict[str, tuple[Callable[[Target], Kernel], int]] = {
    "latency": (lambda target: dispatch_kernel(), 16),
    "dispatch": (lambda target: dispatch_kernel(DISPATCH_OPERATIONS), 4),
    "compute": (lambda target: matmul_kernel(target, "float32", matmul_side(target, "float32") // 2), 1),
    "memory": (lambda target: _memory(target, parallel=False), 1),
    "parallel": (lambda target: _memory(target, parallel=True), 1),
}


def control_names(target: Target) -> tuple[str, ...]:
    return tuple(name for name in _CONTROLS if name != "parallel" or target.name == "cpu")


def build_controls(target: Target, names: Iterable[str]) -> Controls:
    """Leaves out any that does not fit in memory."""
    controls = {}
    for name in names:
        build, calls = _CONTROLS[name]
        try:
            workload = Workload(build(target).run)
        except CannotMeasureError:
            continue
        workload.first_call()
        controls[name] = (workload, calls)
    return controls


def cache_flusher(target: Target) -> Callable[[], None]:
    """Reading, unlike writing, leaves no dirty lines for the timed call to write back."""
    kernel = bandwidth_kernel("read", target, min(_FLUSH_BYTES, target.array_bytes))
    return lambda: mx.eval(kernel.run())
