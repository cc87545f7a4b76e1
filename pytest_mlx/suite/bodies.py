"""The bodies of the built-in suite's tests."""

from dataclasses import replace
from typing import Any

import pytest

from pytest_mlx.bench.benchmark import Benchmark, BuiltIn
from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.measure import measure
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.compat import pytest_benchmark, skip_at_test
from pytest_mlx.counting.count import count_kernel
from pytest_mlx.judge.limits import bandwidth_limit
from pytest_mlx.judge.verdicts import slow_conditions
from pytest_mlx.measure.device import CannotMeasureError, measuring_on
from pytest_mlx.measure.kernel import (
    KernelError,
    WrongOutputError,
    kernel_errors,
    kernel_memory,
    start_kernel,
    stopping_rule,
)
from pytest_mlx.report.wording import explain, plain
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Result
from pytest_mlx.selection.gate import hardware_reason
from pytest_mlx.suite.cases import SuiteCase
from pytest_mlx.suite.floors import describe_bandwidth, find_floors


class Suite:
    def __init__(self, session: Benchmarking) -> None:
        self._session, self._target = session, session.target
        self._ceilings = session.ceilings(self._target)
        self._passed: bool | None = None
        self._impossible = False
        options, peak = session.options, session.peak(self._target)
        self.floors = find_floors(session.hardware, self._target.name, peak, options.min_efficiency)
        if options.simulate is not None:
            self.floors = replace(self.floors, why_none="this run is simulated")

    def run_case(self, case: SuiteCase, item: pytest.Item, fixture: Any) -> None:
        pytest_benchmark.claim(fixture)
        fixture.group = f"mlx {case.kind}"
        try:
            with measuring_on(self._target), kernel_errors():
                result = measure(self._session, self._benchmark(case, item, fixture))
        except CannotMeasureError as error:
            self._session.recorder.warn(f"{case.test_name} was skipped: {error}")
            skip_at_test(str(error))
        except KernelError as error:
            failure = f"MLX cannot run {case.test_name} on this {self._target.name.upper()}: {error}"
            # A virtual GPU lacks some of a real one's features, which is no fault of the project's.
            if self._target.name == "gpu" and self._target.hardware.virtual:
                self._session.recorder.warn(failure)
                skip_at_test(hardware_reason(item.config, failure))
            raise pytest.fail.Exception(failure, pytrace=False) from None
        except WrongOutputError as error:
            raise pytest.fail.Exception(f"{case.name}: {error}", pytrace=False) from None
        self._note_ceiling(case, result)

    def check_best(self, fixture: Any) -> None:
        """Check the best kernel against its floor. Run alone, as under --lf, it measures for itself."""
        pytest_benchmark.claim(fixture)
        if self._best() is None:
            self._ceilings.bandwidth_gbs()
        if (best := self._best()) is None:
            pytest.fail("no bandwidth kernel could run, or fit in the memory that is free", pytrace=False)
        recorder, name = self._session.recorder, f"the best kernel, {best[0]},"
        failures = bandwidth_limit(name, best[1], self.floors.best, self.floors.peak)
        self._passed = not failures
        recorder.judged_without_result = True
        self._describe()
        if failures:
            lines = explain([*failures, *slow_conditions(recorder.run.conditions)])
            pytest.fail("\n".join(plain(lines)), pytrace=False)

    def _benchmark(self, case: SuiteCase, item: pytest.Item, fixture: Any) -> Benchmark:
        kernel = case.build()
        workload, first = start_kernel(kernel)
        sizes = {"bytes": kernel.bytes, "flops": kernel.flops, "array bytes": kernel.array_bytes}
        identity = {name: str(value) for name, value in sizes.items() if value}
        counted = self._session.measurement(
            item.nodeid, self._target, first, identity, count_kernel(kernel.run)
        )
        return Benchmark(
            counted=replace(counted, memory=kernel_memory(workload)),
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

    def _note_ceiling(self, case: SuiteCase, result: Result) -> None:
        if case.kind == "matmul":
            self._ceilings.gflops_by_dtype[case.name] = result.gflops or 0
        elif case.kind == "bandwidth":
            if (result.efficiency or 0) > IMPOSSIBLE_SHARE:
                self._impossible = True
                self._ceilings.bandwidth_by_kernel[case.name] = None
            else:
                self._ceilings.bandwidth_by_kernel[case.name] = result.bandwidth_gbs or 0
            self._describe()

    def _best(self) -> tuple[str, float] | None:
        measured = [(name, gbs) for name, gbs in self._ceilings.bandwidth_by_kernel.items() if gbs]
        return max(measured, key=lambda pair: pair[1], default=None)

    def _describe(self) -> None:
        sentence = describe_bandwidth(self.floors, self._best(), self._passed)
        if self._impossible:
            sentence = f"measuring error: a kernel ran at over {IMPOSSIBLE_SHARE:.0%} of the peak"
        recorder = self._session.recorder
        recorder.run = replace(recorder.run, judging=sentence)
