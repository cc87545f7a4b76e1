"""What the benchmarks of one run share: the device, its ceilings, and the history that judges them."""

import functools
from collections.abc import Callable, Generator
from dataclasses import replace

import mlx.core as mx
import pytest

from pytest_mlx.analysis.baseline import find_baseline
from pytest_mlx.analysis.suite_noise import suite_spread
from pytest_mlx.analysis.verdicts import Rules
from pytest_mlx.bench.ceilings import Ceilings
from pytest_mlx.bench.environment import handicaps
from pytest_mlx.bench.history_judge import Patience, history_failure, settle, with_failure
from pytest_mlx.bench.peak import Peak, find_peak
from pytest_mlx.bench.recorder import Recorder
from pytest_mlx.bench.vanished import Collected
from pytest_mlx.machine.current import real_machine
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.options import SUITE_ID, get_options
from pytest_mlx.results.history import History
from pytest_mlx.results.records import Result
from vllm_mlx.measure.device import Target, default_device_name


def is_benchmark(item: pytest.Item) -> bool:
    return "mlx_benchmark" in getattr(item, "fixturenames", ()) or item.nodeid.startswith(f"{SUITE_ID}::")


class Benchmarking:
    def __init__(self, config: pytest.Config, recorder: Recorder, device: str | None, timing: bool) -> None:
        self.recorder, self.timing = recorder, timing
        self.options = get_options(config)
        self.hardware = real_machine(config)
        self.target = Target(self.hardware, device or default_device_name())
        self._ceilings: dict[str, Ceilings] = {}
        self._patience = Patience()
        self._collected = Collected(config)
        self._benchmarks = 1
        self._tracking = (
            timing and (self.options.bench or self.options.save) and self.options.simulate is None
        )
        if self.options.device != "auto":
            config.add_cleanup(functools.partial(mx.set_default_device, mx.default_device()))
            mx.set_default_device(self.target.device)

    def current_target(self) -> Target:
        """A test, or the mlx_device fixture, may have chosen another device than the run's."""
        return Target(self.hardware, default_device_name())

    def peak(self, target: Target) -> Peak | None:
        return find_peak(self.hardware, target.name, self.options)

    def ceilings(self, target: Target) -> Ceilings:
        return self._ceilings.setdefault(target.name, Ceilings(target))

    def judged(self, first: Result, measure_again: Callable[[], Result]) -> Result:
        if not self._tracking:
            return first
        history, run = self._history, self.recorder.run
        acceptances = [one for one in history.acceptances if one.covers(first.id)]
        baseline = find_baseline(history.past(first), acceptances)
        rules = Rules(self.options.tolerance, self._benchmarks, run.versions, saving=self.options.save)
        if first.kind:
            rules = replace(rules, suite_spread=self._suite_spread)
        result = settle(first, measure_again, baseline, rules, self._patience)
        if result.verdict in ("slower", "inconclusive") and (known := handicaps(run.conditions)):
            result = replace(result, reason="; ".join(filter(None, [result.reason, *known])))
        bare_metal = self.hardware.virtual is False
        return with_failure(result, history_failure(result, baseline, self.options.fail_on, bare_metal))

    @functools.cached_property
    def _history(self) -> History:
        return History(self.options.history, machine_key(self.hardware), self.recorder.warn)

    @functools.cached_property
    def _suite_spread(self) -> float:
        return suite_spread(self._history.suite_runs(), self.target.name)

    # Innermost, to see a collector's children before any plugin filters them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._collected.add(report)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._benchmarks = max(1, sum(map(is_benchmark, session.items)))
        if self._tracking:
            vanished = self._collected.vanished(self._history.recent_ids())
            self.recorder.run = replace(self.recorder.run, vanished=vanished)
