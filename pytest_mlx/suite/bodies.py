"""The built-in benchmarks, and the shares of the published peak that the bandwidth kernels must reach."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pytest

from pytest_mlx.bench.benchmark import Benchmark, BuiltIn
from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.measure import measure
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.compat import pytest_benchmark, skip_at_test
from pytest_mlx.counting.count import count_kernel
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.judge.limits import Peak, bandwidth_limit
from pytest_mlx.judge.verdicts import slow_conditions
from pytest_mlx.measure.bandwidth import DEFINITIONS, bandwidth_kernel, dispatch_kernel, sweep_sizes
from pytest_mlx.measure.device import CannotMeasureError, Target, measuring_on
from pytest_mlx.measure.kernel import (
    Kernel,
    KernelError,
    WrongOutputError,
    kernel_errors,
    kernel_memory,
    start_kernel,
    stopping_rule,
)
from pytest_mlx.measure.operators import (
    MATMUL_DTYPES,
    OPERATORS,
    QUANTIZED_BITS,
    matmul_kernel,
    operator_kernel,
    quantized_kernel,
)
from pytest_mlx.report.formatting import percent, significant, size
from pytest_mlx.report.wording import describe_peak, explain, plain
from pytest_mlx.results.records import IMPOSSIBLE_SHARE
from pytest_mlx.selection.gate import hardware_reason

# Healthy Apple GPUs reach 73 to 96% of peak; their CPUs, and VMs, may reach only a third.
BEST_FLOOR = 0.6
KERNEL_FLOOR = 0.3


class Floors(NamedTuple):
    peak: Peak | None
    best: float | None = None  # shares of the peak
    each: float | None = None
    why_none: str = ""


def find_floors(hardware: HardwareInfo, device: str, peak: Peak | None, asked: float | None) -> Floors:
    if peak is None:
        return Floors(
            None, why_none="the run is simulated, or the peak is unknown (--mlx-peak-bandwidth sets it)"
        )
    if asked == 0:
        return Floors(peak, why_none="--mlx-min-efficiency is 0")
    if device == "gpu" and hardware.virtual is False:
        best = asked or BEST_FLOOR
        return Floors(peak, best, min(KERNEL_FLOOR, best * KERNEL_FLOOR / BEST_FLOOR))
    return Floors(
        peak, asked, why_none="this is a CPU, or may be a virtual machine (--mlx-min-efficiency sets one)"
    )


def describe_bandwidth(floors: Floors, best: tuple[str, float] | None, passed: bool | None) -> str:
    """Return one sentence for the reports. `passed` is None if the floor's test did not run."""
    peak = floors.peak
    found = f"best bandwidth {significant(best[1])} GB/s ({best[0]})" if best else "bandwidth"
    if best and peak:
        found += f", {percent(best[1] / peak.gbs)} of {describe_peak(peak.gbs, peak.source)}"
    if peak and peak.floor_gbs != peak.gbs:
        found += f"; the bin is uncertain, so floors use {peak.floor_gbs:g} GB/s"
    if floors.best is None or passed is None:
        why = "test_best_bandwidth did not run" if floors.best else floors.why_none
        return f"{found}. No minimum is enforced: {why}"
    return f"{found}: {'passes' if passed else 'FAILS'} the floor of {percent(floors.best)}"


class SuiteCase(NamedTuple):
    kind: str
    name: str
    build: Callable[[], Kernel]


def cases(target: Target, operators: bool) -> Iterator[SuiteCase]:
    """Their names are ids in stored histories: never rename one."""

    for name in DEFINITIONS:
        yield SuiteCase("bandwidth", name, partial(bandwidth_kernel, name, target))
    for array_bytes in sweep_sizes(target):
        yield SuiteCase("sweep", size(array_bytes), partial(bandwidth_kernel, "add", target, array_bytes))
    yield SuiteCase("dispatch", "latency", dispatch_kernel)
    for dtype in MATMUL_DTYPES:
        yield SuiteCase("matmul", dtype, partial(matmul_kernel, target, dtype))
    for bits in QUANTIZED_BITS:
        yield SuiteCase("quantized", f"{bits}-bit", partial(quantized_kernel, target, bits))
    if operators:
        for name in OPERATORS:
            yield SuiteCase("operator", name, partial(operator_kernel, name, target))


class Suite:
    def __init__(self, session: Benchmarking) -> None:
        self._session, self._target = session, session.target
        self._ceilings = session.ceilings(self._target)
        self._passed: bool | None = None
        self._impossible = False
        peak, asked = session.peak(self._target), session.options.min_efficiency
        self.floors = find_floors(session.hardware, self._target.name, peak, asked)

    def run_case(self, case: SuiteCase, item: pytest.Item, fixture: Any) -> None:
        pytest_benchmark.claim(fixture)
        fixture.group = f"mlx {case.kind}"
        try:
            with measuring_on(self._target), kernel_errors():
                result = measure(self._session, self._benchmark(case, item, fixture))
        except CannotMeasureError as error:
            self._session.recorder.warn(f"{item.name} was skipped: {error}")
            skip_at_test(str(error))
        except KernelError as error:
            failure = f"MLX cannot run {item.name} on this {self._target.name.upper()}: {error}"
            # A virtual GPU lacks some of a real one's features, which is no fault of the project's.
            if self._target.name == "gpu" and self._target.hardware.virtual:
                self._session.recorder.warn(failure)
                skip_at_test(hardware_reason(item.config, failure))
            raise pytest.fail.Exception(failure, pytrace=False) from None
        except WrongOutputError as error:
            raise pytest.fail.Exception(f"{case.name}: {error}", pytrace=False) from None
        if case.kind == "matmul":
            self._ceilings.gflops_by_dtype[case.name] = result.gflops or 0
        elif case.kind == "bandwidth":
            is_impossible = (result.efficiency or 0) > IMPOSSIBLE_SHARE
            self._ceilings.bandwidth_by_kernel[case.name] = None if is_impossible else result.bandwidth_gbs
            self._impossible |= is_impossible
            self._describe()

    def check_best(self, fixture: Any) -> None:
        """Check the best kernel against its floor. Run alone, as under --lf, it measures for itself."""
        pytest_benchmark.claim(fixture)
        if self._best() is None:
            self._ceilings.bandwidth_gbs()
        best = self._best()
        if best is None:
            pytest.fail("no bandwidth kernel could run, or fit in the memory that is free", pytrace=False)
        recorder, name = self._session.recorder, f"the best kernel, {best[0]},"
        failures = bandwidth_limit(name, best[1], self.floors.best, self.floors.peak)
        self._passed = not failures
        self._describe()
        if failures:
            lines = explain([*failures, *slow_conditions(recorder.run.conditions)])
            pytest.fail("\n".join(plain(lines)), pytrace=False)

    def _benchmark(self, case: SuiteCase, item: pytest.Item, fixture: Any) -> Benchmark:
        kernel = case.build()
        workload, first = start_kernel(kernel)
        sizes = {"bytes": kernel.bytes, "flops": kernel.flops, "array bytes": kernel.array_bytes}
        identity = {name: str(value) for name, value in sizes.items() if value}
        counted = self._session.measurement(item.nodeid, self._target, first, identity)
        return Benchmark(
            counted=replace(counted, work=count_kernel(kernel.run), memory=kernel_memory(workload)),
            item=item,
            fixture=fixture,
            target=self._target,
            workload=workload,
            first=first,
            options=BenchmarkOptions(bytes=kernel.bytes, flops=kernel.flops),
            rule=stopping_rule(kernel, self._target),
            # Arrays that fit in a cache are not bound by the memory's peak.
            peak=None if case.kind == "sweep" else self.floors.peak,
            built_in=BuiltIn(case.kind, case.name, kernel.array_bytes, self.floors.each),
        )

    def _best(self) -> tuple[str, float] | None:
        measured = [(name, gbs) for name, gbs in self._ceilings.bandwidth_by_kernel.items() if gbs]
        return max(measured, key=lambda pair: pair[1], default=None)

    def _describe(self) -> None:
        sentence = describe_bandwidth(self.floors, self._best(), self._passed)
        if self._impossible:
            sentence = f"measuring error: a kernel ran at over {IMPOSSIBLE_SHARE:.0%} of the peak"
        recorder = self._session.recorder
        recorder.run = replace(recorder.run, judging=sentence)
