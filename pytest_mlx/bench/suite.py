"""The bodies of the built-in suite's tests."""

from dataclasses import replace
from typing import Any

import pytest

from pytest_mlx.bench import floors
from pytest_mlx.bench.environment import handicaps
from pytest_mlx.bench.figures import to_result, with_rates
from pytest_mlx.bench.history_judge import with_failure
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.bench.suite_cases import Case
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Result
from vllm_mlx.measure.controls import build_controls
from vllm_mlx.measure.device import CannotMeasureError, measuring_on
from vllm_mlx.measure.kernel import WrongOutputError, measure_kernel


class Suite:
    def __init__(self, session: Benchmarking) -> None:
        self._session, self._target = session, session.target
        self._ceilings = session.ceilings(self._target)
        self._passed: bool | None = None
        self._impossible = False
        options, peak = session.options, session.peak(self._target)
        self.floors = floors.find_floors(session.hardware, self._target.name, peak, options.min_efficiency)
        if options.simulate is not None:
            self.floors = replace(self.floors, why_none="this run is simulated")

    def run_case(self, case: Case, item: pytest.Item, benchmark: Any) -> None:
        session = self._session
        pytest_benchmark.claim(benchmark)
        benchmark.group = f"mlx {case.kind}"
        try:
            result = session.judged(self._measure(case, item), lambda: self._measure(case, item))
        except CannotMeasureError as error:
            session.recorder.warn(f"{case.test_name} was skipped: {error}")
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        except WrongOutputError as error:
            raise pytest.fail.Exception(f"{case.name}: {error}", pytrace=False) from None
        if case.kind == "bandwidth":
            result = with_failure(result, self._judge_kernel(case.name, result.bandwidth_gbs or 0))
        elif case.kind == "matmul":
            self._ceilings.gflops_by_dtype[case.name] = result.gflops or 0
        session.recorder.hold(item, benchmark, result)

    def check_best(self, benchmark: Any) -> None:
        """Run alone, as under --lf, it measures for itself."""
        pytest_benchmark.claim(benchmark)
        self._ceilings.bandwidth_gbs()
        if (best := self._best()) is None:
            pytest.fail("no bandwidth kernel fits in the memory that is free right now", pytrace=False)
        name, peak = f"the best kernel, {best[0]},", self.floors.peak
        failure = floors.impossible(name, best[1], peak) or self._shortfall(name, best[1], self.floors.best)
        self._passed = failure is None
        self._session.recorder.judged_without_result = True
        self._describe()
        if failure:
            pytest.fail(failure, pytrace=False)

    def _measure(self, case: Case, item: pytest.Item) -> Result:
        """Every array is allocated afresh."""
        with measuring_on(self._target):
            found = measure_kernel(case.build(), self._target, build_controls(self._target, case.controls))
        sizes = {"bytes": found.bytes, "flops": found.flops, "array bytes": found.array_bytes}
        result = replace(
            to_result(item.nodeid, self._target, found.timing),
            kind=case.kind,
            name=case.name,
            workload={name: str(value) for name, value in sizes.items() if value},
            first_call_seconds=found.first_call_seconds,
            bytes=found.bytes,
            flops=found.flops,
            array_bytes=found.array_bytes,
        )
        # Arrays that fit in a cache are not bound by the memory's peak.
        return with_rates(result, None if case.kind == "sweep" else self.floors.peak)

    def _judge_kernel(self, name: str, gbs: float) -> str | None:
        if failure := floors.impossible(name, gbs, self.floors.peak):
            self._impossible = True
        else:
            self._ceilings.bandwidth_by_kernel[name] = gbs
            failure = self._shortfall(name, gbs, self.floors.each)
        self._describe()
        return failure

    def _shortfall(self, name: str, gbs: float, floor: float | None) -> str | None:
        known = handicaps(self._session.recorder.run.conditions)
        return floors.shortfall(name, gbs, floor, self.floors.peak, known)

    def _best(self) -> tuple[str, float] | None:
        return max(self._ceilings.bandwidth_by_kernel.items(), key=lambda pair: pair[1], default=None)

    def _describe(self) -> None:
        sentence = floors.judging(self.floors, self._best(), self._passed)
        if self._impossible:
            sentence = f"measuring error: a kernel ran at over {IMPOSSIBLE_SHARE:.0%} of the peak"
        recorder = self._session.recorder
        recorder.run = replace(recorder.run, judging=sentence)
