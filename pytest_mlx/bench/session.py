"""What the benchmarks of one run share: the device, its ceilings, and their judge."""

import contextlib
import functools
from collections.abc import Callable, Generator

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark, Judge
from pytest_mlx.bench.case import Case
from pytest_mlx.bench.ceilings import Ceilings, find_peak
from pytest_mlx.bench.estimator import Estimator
from pytest_mlx.bench.history_judge import HistoryJudge
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.bench.vanished import Unmeasured
from pytest_mlx.counting import count
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.work import Work
from pytest_mlx.judge.limits import Peak
from pytest_mlx.machine.current import real_machine
from pytest_mlx.measure.device import Target, default_device_name, refusing_over
from pytest_mlx.measure.workload import FirstCall
from pytest_mlx.options import ESTIMATOR_PLUGIN, WORKER_PLUGIN, get_options, is_benchmark, is_built_in
from pytest_mlx.results.measurement import Measurement, to_results
from pytest_mlx.results.records import Result


class Benchmarking:
    def __init__(self, config: pytest.Config, recorder: Recorder, device: str | None, timing: bool) -> None:
        self.config, self.recorder, self.timing = config, recorder, timing
        self.options = get_options(config)
        self.measuring = timing or self.options.count_only  # whether benchmarks leave results
        self.hardware = real_machine(config)
        self.target = Target(self.hardware, device or default_device_name())
        self._ceilings: dict[str, Ceilings] = {}
        self.unmeasured = Unmeasured(config)
        config.pluginmanager.register(self.unmeasured)
        tracking = (
            self.measuring and (self.options.bench or self.options.save) and not self.options.only_selects
        )
        self._history_judge = HistoryJudge(self.options, recorder) if tracking else None
        self.default_judge: Judge = self._history_judge or _no_verdict
        self.judge: Judge = self.default_judge
        self.is_side = config.pluginmanager.has_plugin(WORKER_PLUGIN)  # of a paired run
        # The base is checked out elsewhere, which must not change an id or a workload that holds a path.
        self.in_working_tree: Callable[[str], str] = str
        # In a paired run, another process may have counted the benchmark already.
        self.known_work: Callable[[Case], Work | None] = lambda case: None
        # What a paired run wants of a benchmark's output: None, "" to have it read, or a verdict to locate.
        self.wanted_output: Callable[[Case], str | None] = lambda case: None
        self.before_first_call: Callable[[], None] = lambda: None
        self.estimator: Estimator | None = config.pluginmanager.get_plugin(ESTIMATOR_PLUGIN)
        self.room_check = contextlib.ExitStack()  # closed before anything is timed
        whole_run = contextlib.ExitStack()
        config.add_cleanup(whole_run.close)
        if self.options.device != "auto":
            whole_run.callback(mx.set_default_device, mx.default_device())
            mx.set_default_device(self.target.device)
        whole_run.callback(setattr, count, "cpu_named", count.cpu_named)
        count.cpu_named = self.options.cpu_named
        if self.options.count_only and device == "cpu" and not (self.estimator or count.cpu_named):
            whole_run.enter_context(MetalGraph().building())

    def measurement(
        self, benchmark_id: str, target: Target, first: FirstCall, identity: dict[str, str]
    ) -> Measurement:
        """Return what is known of a benchmark after its first call."""
        run = self.recorder.run
        return Measurement(
            benchmark_id,
            self.options.tolerance,
            target.name,
            identity,
            first_call_seconds=first.seconds,
            versions=run.versions,
            conditions=run.conditions,
        )

    def current_target(self) -> Target:
        """A test, or the mlx_device fixture, may have chosen another device than the run's."""
        return Target(self.hardware, default_device_name())

    def peak(self, target: Target) -> Peak | None:
        return find_peak(self.hardware, target.name, self.options)

    def ceilings(self, target: Target) -> Ceilings:
        return self._ceilings.setdefault(target.name, Ceilings(target))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self.room_check:
            if is_benchmark(item) and not (is_built_in(item) or self.estimator):
                self.room_check.enter_context(refusing_over(self.target))
            return (yield)

    @functools.cached_property
    def _known_ids(self) -> set[str]:
        """The benchmarks of the history's last few runs."""
        return (
            self._history_judge.history.recent_ids(with_rates=self.timing) if self._history_judge else set()
        )

    def pytest_collection_finish(self) -> None:
        # The conditions are read before the machine is busy, and the history before it grows.
        if self.measuring:
            _ = self.recorder.run, self._known_ids

    @pytest.hookimpl(tryfirst=True)  # before the recorder writes
    def pytest_sessionfinish(self) -> None:
        unmeasured = self._known_ids - {result.id for result in self.recorder.results}
        if unmeasured:
            self.recorder.add_vanished(filter(self.unmeasured.is_gone, unmeasured))
            self.recorder.add_findings(self.unmeasured.skipped(unmeasured))


def _no_verdict(benchmark: Benchmark) -> list[Result]:
    return to_results(benchmark.measure())
