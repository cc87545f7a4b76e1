"""What the benchmarks of one run share: the device, its ceilings, and their judge."""

import functools
from collections.abc import Callable, Generator
from typing import Final

import mlx.core as mx
import pytest

from pytest_mlx.bench.benchmark import Benchmark, Judge
from pytest_mlx.bench.ceilings import Ceilings, Peak, find_peak
from pytest_mlx.bench.history_judge import HistoryJudge
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.bench.vanished import Collected, Passed
from pytest_mlx.counting.work import Work
from pytest_mlx.machine.current import real_machine
from pytest_mlx.measure.device import Target, default_device_name
from pytest_mlx.measure.timing import Timing
from pytest_mlx.options import SUITE_ID, WORKER_PLUGIN, get_options

MakeJudge = Callable[["Benchmarking"], Judge]


def is_benchmark(item: pytest.Item) -> bool:
    return "mlx_benchmark" in getattr(item, "fixturenames", ()) or item.nodeid.startswith(f"{SUITE_ID}::")


class Benchmarking:
    def __init__(
        self,
        config: pytest.Config,
        recorder: Recorder,
        device: str | None,
        timing: bool,
        make_judge: MakeJudge | None,
    ) -> None:
        self.recorder, self.timing = recorder, timing
        self.options = get_options(config)
        self.measuring = timing or self.options.count_only  # whether benchmarks leave results
        self.hardware = real_machine(config)
        self.target = Target(self.hardware, device or default_device_name())
        self._ceilings: dict[str, Ceilings] = {}
        self._collected, self._passed = Collected(config), Passed()
        self._known_ids: set[str] = set()  # to the history
        tracking = (
            self.measuring and (self.options.bench or self.options.save) and self.options.simulate is None
        )
        self._history_judge = HistoryJudge(self.options, recorder) if tracking else None
        self.default_judge: Judge = self._history_judge or _no_verdict
        # A side of a paired run leaves rooflines and gates to the user's own run.
        self.is_side = config.pluginmanager.has_plugin(WORKER_PLUGIN)
        # The base is checked out elsewhere, which must not change an id or a workload that holds a path.
        self.in_working_tree: Callable[[str], str] = str
        # In a paired run, another process may have counted the benchmark with this id already.
        self.known_work: Callable[[str, pytest.Item], Work | None] = lambda benchmark, item: None
        if self.options.device != "auto":
            config.add_cleanup(functools.partial(mx.set_default_device, mx.default_device()))
            mx.set_default_device(self.target.device)
        self.judge: Final = make_judge(self) if make_judge else self.default_judge

    def current_target(self) -> Target:
        """A test, or the mlx_device fixture, may have chosen another device than the run's."""
        return Target(self.hardware, default_device_name())

    def peak(self, target: Target) -> Peak | None:
        return find_peak(self.hardware, target.name, self.options)

    def ceilings(self, target: Target) -> Ceilings:
        return self._ceilings.setdefault(target.name, Ceilings(target))

    # Innermost, to see a collector's children before any plugin filters them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._collected.add(report)
        return report

    def pytest_collection_finish(self) -> None:
        if self._history_judge:
            self._known_ids = self._history_judge.history.recent_ids(with_rates=self.timing)
            self.recorder.add_vanished(self._collected.vanished(self._known_ids))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passed.add(report)

    @pytest.hookimpl(tryfirst=True)  # before the recorder writes
    def pytest_sessionfinish(self) -> None:
        unmeasured = self._known_ids - {result.id for result in self.recorder.results}
        self.recorder.add_vanished(self._passed.vanished(unmeasured))


def _no_verdict(benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, None]:
    return time(), None
