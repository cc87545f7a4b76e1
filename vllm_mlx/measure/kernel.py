"""A built-in kernel: its work, what that moves, and how its output is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_mlx.hardware.info import GIB
from vllm_mlx.measure.device import Target
from vllm_mlx.measure.memory import forget_earlier_work
from vllm_mlx.measure.stopping import StoppingRule
from vllm_mlx.measure.timing import Controls, Measurement, measure
from vllm_mlx.measure.workload import Workload


class WrongOutputError(RuntimeError):
    """A kernel computed the wrong thing, so its time means nothing."""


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
    timing: Measurement
    first_call_seconds: float
    bytes: int | None
    flops: int | None
    array_bytes: int | None

    @property
    def bandwidth_gbs(self) -> float:
        return (self.bytes or 0) / self.timing.seconds / 1e9

    @property
    def gflops(self) -> float:
        return (self.flops or 0) / self.timing.seconds / 1e9


def measure_kernel(kernel: Kernel, target: Target, controls: Controls | None = None) -> KernelMeasurement:
    """Call this inside measuring_on(target)."""
    forget_earlier_work()
    workload = Workload(kernel.run, pipelined=kernel.pipelined)
    first_call_seconds = workload.first_call().seconds
    timing = measure(workload, _rule(kernel, target), controls)
    if not kernel.is_right(kernel.run()):
        raise WrongOutputError("the kernel's output is wrong, so its time is not reported")
    return KernelMeasurement(timing, first_call_seconds, kernel.bytes, kernel.flops, kernel.array_bytes)


def _rule(kernel: Kernel, target: Target) -> StoppingRule:
    if not kernel.pipelined:
        return StoppingRule(max_seconds=0.2)
    if target.name == "cpu":
        return StoppingRule(max_seconds=0.25, min_rounds=12, round_seconds=0.005)
    # A long round spreads the cost of starting and draining the queue, 0.1 ms, which shows at full speed.
    round_seconds = 0.15 if (kernel.array_bytes or 0) >= GIB else 0.02
    return StoppingRule(max_seconds=0.4, round_seconds=round_seconds, precision=0.001, precise_after_rounds=8)
