"""A built-in kernel: its work, what that moves, and how its output is checked."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_mlx.hardware.info import GIB
from pytest_mlx.measure.device import Target
from pytest_mlx.measure.memory import MemoryUse, clear_caches, peak_of
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import time_workload
from pytest_mlx.measure.workload import FirstCall, Workload


class WrongOutputError(RuntimeError):
    """A kernel computed the wrong thing, so its time means nothing."""


class KernelError(RuntimeError):
    """MLX could not build or run a kernel."""


@contextlib.contextmanager
def kernel_errors() -> Iterator[None]:
    """Turn MLX's errors, which have no class of their own, into a KernelError of one line."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if type(error) not in (RuntimeError, ValueError):
            raise
        raise KernelError(textwrap.shorten(str(error), 300)) from error


@dataclass(frozen=True)
class Kernel:
    run: Callable[[], Any]
    is_right: Callable[[Any], bool]
    bytes: int | None = None
    flops: int | None = None
    array_bytes: int | None = None
    pipelined: bool = True


@dataclass(frozen=True)
class KernelMeasurement:
    bandwidth_gbs: float
    gflops: float


def start_kernel(kernel: Kernel) -> tuple[Workload, FirstCall]:
    """Make the first call and check its output. Raises WrongOutputError."""
    workload = Workload(kernel.run, pipelined=kernel.pipelined)
    first = workload.first_call()
    if not kernel.is_right(first.output):
        raise WrongOutputError("the kernel's output is wrong, so its time is not reported")
    return workload, replace(first, output=None)  # it may take gigabytes


def kernel_memory(workload: Workload) -> MemoryUse:
    """A kernel keeps no state, so one call shows its peak."""
    clear_caches()
    return MemoryUse(peak_of(workload, lambda: workload.run(1))[0])


def measure_kernel(kernel: Kernel, target: Target) -> KernelMeasurement:
    """Call this inside measuring_on(target)."""
    workload, _ = start_kernel(kernel)
    nanoseconds = (
        1e9 * time_workload(workload, stopping_rule(kernel, target), kernel_memory(workload)).seconds
    )
    return KernelMeasurement((kernel.bytes or 0) / nanoseconds, (kernel.flops or 0) / nanoseconds)


def stopping_rule(kernel: Kernel, target: Target) -> StoppingRule:
    if not kernel.pipelined:
        return StoppingRule(max_seconds=0.5)
    if target.name == "cpu":
        return StoppingRule(max_seconds=0.5, min_rounds=12, round_seconds=0.005)
    # A long round spreads the cost of starting and draining the queue, 0.1 ms, which shows at full speed.
    round_seconds = 0.15 if (kernel.array_bytes or 0) >= GIB else 0.02
    return StoppingRule(max_seconds=0.4, round_seconds=round_seconds, precision=0.001, precise_after_rounds=8)
