"""--mlx-estimate: running the benchmarks as another machine would, without computing their large arrays."""

import contextlib
import gc
import inspect
import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import TestCase

import pytest

from pytest_mlx.bench.recorder import READS_TIMINGS
from pytest_mlx.compat import skip_at_test
from pytest_mlx.counting.answers import answering_for
from pytest_mlx.counting.clock import SLOWLY, Clock, Readings
from pytest_mlx.counting.count import count_workload
from pytest_mlx.counting.estimate import chip_table, estimate, weights_of
from pytest_mlx.counting.hollow import Hollow, NotComputedError
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.trace import LONG_CALL_OPERATIONS
from pytest_mlx.hardware.machines import Machine
from pytest_mlx.measure.memory import clear_caches, measure_memory
from pytest_mlx.measure.workload import Workload
from pytest_mlx.options import is_benchmark
from pytest_mlx.results.measurement import Measurement

_OBJECTS_A_COLLECTION = 100_000


class Estimator:
    def __init__(self, machine: Machine) -> None:
        """Raises ValueError."""
        self._machine, self._weights = machine, weights_of(machine)
        self._hollow, self._clock = Hollow(), Clock()
        self._is_after_benchmark = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enter it before the project is imported, since modules ask for Metal as they load."""
        graph = MetalGraph(self._weights, bool(self._machine.hardware.nax), self._hollow.have_values)
        answers = answering_for(self._machine, self._hollow.make_up)
        with contextlib.ExitStack() as stack:
            # Reading graphs makes millions of objects, and few cycles.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_A_COLLECTION)
            for context in (answers, graph.building(), self._hollow.active(), self._clock.installed()):
                stack.enter_context(context)
            yield

    @contextlib.contextmanager
    def benchmark(self) -> Iterator[None]:
        self._is_after_benchmark = False
        yield
        self._is_after_benchmark = True
        self._hollow.reads.clear()

    def measure(self, counted: Measurement, workload: Workload) -> Measurement:
        """Count a benchmark, and measure its memory. A loop shows within one call how its work varies."""
        work = count_workload(workload, again=workload.size <= LONG_CALL_OPERATIONS)
        readings: list[dict[str, Any]] = []  # the rates of each call

        def invoke(pace: int = 1) -> tuple[object, float]:
            with self._clock.replay(workload.evaluations, [self._weights, *chip_table()], pace):
                output, seconds = Workload.invoke(workload)
            readings.append({name: read(output) for name, read in workload.rates.items()})
            return output, seconds

        workload.long = True
        with pytest.MonkeyPatch.context() as patch:
            if work.knows("bytes"):
                workload.counted_peaks = work.peaks
                patch.setattr(workload, "invoke", invoke)
            clear_caches()
            memory = measure_memory(workload)
        first, rates = readings[0] if readings else {}, {}
        if not all(isinstance(rate, Readings) for rate in first.values()):  # as after float() or round()
            workload.prepare("estimating")
            invoke(SLOWLY)
        for name, rate in first.items():
            *each, slow = (
                rate.each.tolist() if isinstance(rate, Readings) else map(float, (rate, readings[-1][name]))
            )
            # Anything else has mixed in this runner's own time, or is no rate.
            if slow > 0 and math.isclose(each[0], SLOWLY * slow, rel_tol=0.01):
                rates[name] = each
        inputs = workload.reach().arrays()
        work = replace(work, largest_bytes=max([work.largest_bytes, *(one.nbytes for one in inputs)]))
        found = replace(
            estimate(work, self._machine, rates),
            unit=counted.rate_unit or "",
            made_up=tuple(self._hollow.reads),
            lacks=tuple(name for name in workload.rates if name not in rates),
        )
        return replace(counted, work=replace(work, estimate=found), memory=memory)

    def pytest_configure(self, config: pytest.Config) -> None:
        if folder := config.getoption("basetemp"):
            self._hollow.scratch_folders.append(Path(folder).resolve())

    @pytest.hookimpl(trylast=True)  # once unittest's methods have the fixture
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not is_benchmark(item)])
        items[:] = filter(is_benchmark, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._hollow.reads.clear()
        self._is_after_benchmark = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> None:
        if isinstance(getattr(item, "instance", None), TestCase) and not inspect.iscoroutinefunction(
            item.obj
        ):
            item.obj = self._skipping_checks()(item.obj)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self) -> Generator[None, object, object]:
        with self._skipping_checks():
            return (yield)

    @contextlib.contextmanager
    def _skipping_checks(self) -> Iterator[None]:
        """After a benchmark, skip at a failed check, or at an error that made-up values may have caused."""
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            is_check = isinstance(error, AssertionError | NotComputedError | pytest.fail.Exception)
            if not (self._is_after_benchmark and (is_check or self._hollow.reads)):
                raise
            skip_at_test(f"{READS_TIMINGS} or values, which an estimate lacks: {error!r:.80}")
