"""The best rates of a device in this run. One that the suite left out is measured on demand."""

import contextlib
from collections.abc import Callable

from vllm_mlx.measure.bandwidth import bandwidth_kernel
from vllm_mlx.measure.compute import MATMUL_DTYPES, matmul_kernel
from vllm_mlx.measure.device import CannotMeasureError, Target, measuring_on
from vllm_mlx.measure.kernel import Kernel, KernelMeasurement, measure_kernel


class Ceilings:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.bandwidth_by_kernel: dict[str, float] = {}
        self.gflops_by_dtype: dict[str, float] = {}

    def bandwidth_gbs(self) -> float | None:
        target = self._target
        if not self.bandwidth_by_kernel:
            for name in ("read", "add"):
                with contextlib.suppress(CannotMeasureError):
                    found = self._measure(lambda: bandwidth_kernel(name, target, target.array_bytes))  # noqa: B023
                    self.bandwidth_by_kernel[name] = found.bandwidth_gbs
        return max(self.bandwidth_by_kernel.values(), default=None)

    def gflops(self, dtype: str | None) -> float | None:
        name = dtype if dtype is not None and dtype in MATMUL_DTYPES else "float32"
        if name not in self.gflops_by_dtype:
            with contextlib.suppress(CannotMeasureError):
                self.gflops_by_dtype[name] = self._measure(lambda: matmul_kernel(self._target, name)).gflops
        return self.gflops_by_dtype.get(name)

    def _measure(self, build: Callable[[], Kernel]) -> KernelMeasurement:
        with measuring_on(self._target):
            return measure_kernel(build(), self._target)
