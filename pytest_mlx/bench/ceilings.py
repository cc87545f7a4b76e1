"""What a rate is held against: the published peak of a device, and its best rates in this run."""

import contextlib
import functools
from collections.abc import Callable

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.judge.limits import Peak
from pytest_mlx.judge.roofline import DispatchCost
from pytest_mlx.measure.bandwidth import DEFINITIONS, bandwidth_kernel, dispatch_kernel
from pytest_mlx.measure.device import CannotMeasureError, Target, measuring_on
from pytest_mlx.measure.kernel import (
    Kernel,
    KernelError,
    KernelMeasurement,
    kernel_errors,
    measure_kernel,
    start_kernel,
)
from pytest_mlx.measure.memory_use import MemoryUse
from pytest_mlx.measure.operators import MATMUL_DTYPES, matmul_kernel, uses_tf32
from pytest_mlx.measure.stopping import StoppingRule
from pytest_mlx.measure.timing import time_workload
from pytest_mlx.options import Options

_CHAIN_OPERATIONS = 64


def find_peak(hardware: HardwareInfo, device: str, options: Options) -> Peak | None:
    if options.simulate is not None:
        return None
    if options.peak_bandwidth:
        return Peak(options.peak_bandwidth, options.peak_bandwidth, "--mlx-peak-bandwidth")
    gbs = hardware.memory_bandwidth_gbs
    # Apple's CPU shares the GPU's memory; an NVIDIA card's peak says nothing of the host's.
    if gbs is None or not (hardware.apple_silicon or device == "gpu"):
        return None
    source = f"the {hardware.chip_name} profile" if hardware.apple_silicon else "NVML"
    return Peak(gbs, hardware.min_bandwidth_gbs or gbs, source)


class Ceilings:
    """The suite fills these in. One that it has left out is measured on demand."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.bandwidth_by_kernel: dict[str, float | None] = {}  # None: it gave no usable figure
        self.gflops_by_dtype: dict[str, float] = {}

    def bandwidth_gbs(self) -> float | None:
        """Return the best of all the bandwidth kernels, whichever of them the run has selected."""
        for name in DEFINITIONS:
            if name not in self.bandwidth_by_kernel:
                self.bandwidth_by_kernel[name] = self._measure(
                    bandwidth_kernel, name, self._target
                ).bandwidth_gbs
        return max(filter(None, self.bandwidth_by_kernel.values()), default=None)

    def gflops(self, dtype: str | None) -> float | None:
        name = dtype if dtype in MATMUL_DTYPES else "float32"
        if name not in self.gflops_by_dtype:
            self.gflops_by_dtype[name] = self._measure(matmul_kernel, self._target, name).gflops
        return self.gflops_by_dtype[name] or None

    @functools.cached_property
    def tf32(self) -> bool:
        """Whether the float32 ceiling is really TF32's."""
        with measuring_on(self._target):
            return uses_tf32(self._target)

    @functools.cached_property
    def dispatch(self) -> DispatchCost:
        rule = StoppingRule(max_seconds=0.03, round_seconds=0.001)
        with measuring_on(self._target):
            one, chain = (
                time_workload(start_kernel(dispatch_kernel(count))[0], rule, MemoryUse(0)).seconds
                for count in (1, _CHAIN_OPERATIONS)
            )
        return DispatchCost(one, max(0.0, chain - one) / (_CHAIN_OPERATIONS - 1))

    def _measure(self, build: Callable[..., Kernel], *arguments: object) -> KernelMeasurement:
        """The rates of a kernel that cannot run are 0."""
        with (
            contextlib.suppress(CannotMeasureError, KernelError),
            measuring_on(self._target),
            kernel_errors(),
        ):
            return measure_kernel(build(*arguments), self._target)
        return KernelMeasurement(0, 0)
