"""--mlx-against: the pairs run before the first test, and each benchmark then collects its verdict."""

import os
import sys
from collections.abc import Callable, Generator
from dataclasses import replace

import pytest

from pytest_mlx.analysis.differences import version_differences
from pytest_mlx.analysis.memory import MemoryChange, MemoryFigures
from pytest_mlx.analysis.verdicts import TimeChange, Verdict
from pytest_mlx.analysis.work import WorkChange, weights_for
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.session import Benchmarking, is_benchmark
from pytest_mlx.measure.memory import MemoryUse
from pytest_mlx.measure.timing import Timing, rounded
from pytest_mlx.options import INITIAL_ENVIRON, SUITE_ID
from pytest_mlx.paired import explanations
from pytest_mlx.paired.base import changed_requirements, find_base
from pytest_mlx.paired.evidence import Evidence, Unreached
from pytest_mlx.paired.experiment import Experiment, Limits
from pytest_mlx.paired.launch import OwnImports
from pytest_mlx.paired.process import Launcher, SideError, scratch_folder
from pytest_mlx.paired.repository import GitError
from pytest_mlx.paired.sides import Invocation, Side
from pytest_mlx.results.records import Acceptance, Against


class PairedJudge:
    def __init__(self, config: pytest.Config, session: Benchmarking) -> None:
        self._config, self._session, self._options = config, session, session.options
        self._base = find_base(self._options, config.rootpath)
        self._change = Side("the change", self._base.working_tree)
        self._history_judge = session.default_judge
        self._experiment: Experiment | None = None
        self._acceptances = list(self._base.new_acceptances(self._options.history))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = [item for item in session.items if is_benchmark(item) and self._is_paired(item)]
        stopping = session.testsfailed and not self._config.getoption("continue_on_collection_errors")
        if not items and not stopping:
            if self._options.suite == "only":
                raise pytest.UsageError(explanations.NOTHING_TO_COMPARE)
            # One workflow serves every project, also one that has no benchmark of its own yet.
            self._session.recorder.warn(explanations.NOTHING_TO_COMPARE)
        elif not stopping:
            _ = self._session.recorder.run  # its conditions are read before the machine is busy
            try:
                self._run_pairs(items)
            except (SideError, GitError) as error:
                raise pytest.UsageError(f"--mlx-against: {error}") from None
        return (yield)

    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, Verdict | None]:
        if not self._is_paired(benchmark.item):
            return self._history_judge(benchmark, time)
        if self._experiment is None:
            pytest.fail(explanations.unreached(Unreached(self._change, None), benchmark.id), pytrace=False)
        evidence = self._experiment.evidence(benchmark.id, benchmark.item.nodeid)
        accepted = self._accepted(benchmark.id)
        if isinstance(evidence.gap, Unreached) and not accepted:
            pytest.fail(explanations.unreached(evidence.gap, benchmark.id), pytrace=False)

        if stale := self._imports.stale():
            if self._options.save:
                pytest.fail(f"not saved: {explanations.stale(stale)}", pytrace=False)
            self._session.recorder.warn(explanations.stale(stale))

        compared = not (evidence.gap or accepted)
        history: Verdict | None = None
        if self._options.save:  # a saved run is measured like the others, and hands on what they need
            timing, history = self._history_judge(benchmark, time)
        elif compared and not evidence.pairs[0].change.offer.leaks:  # a bounded cache needs longer to fill
            timing = _pooled(evidence)
        else:
            timing = time()
        versions = self._experiment.collected[self._experiment.base].versions
        weights = weights_for(benchmark.target.name, self._session.recorder.run)
        verdict = Verdict(
            memory=MemoryChange(MemoryFigures.of(timing.memory), None, self._options.tolerance),
            work=WorkChange(benchmark.work, None, weights, self._options.tolerance),
            against=Against(self._base.commit, versions, self._base.python),
            reason=None if accepted else explanations.reason(evidence),
            accepted_reason="; ".join(one.reason for one in accepted) or None,
            anchor=history.anchor if history else None,
            acceptances=history.acceptances if history else (),
        )
        return timing, self._compared(verdict, evidence, timing.seconds) if compared else verdict

    def _compared(self, verdict: Verdict, evidence: Evidence, seconds: float) -> Verdict:
        assert self._experiment is not None
        assert verdict.against is not None
        first, interval = evidence.pairs[0], evidence.interval
        tolerance = evidence.tolerance(self._options.tolerance)
        # The machine's speed wanders, so the base's time is given at the speed at which `seconds` was taken.
        base_seconds = seconds / (1 + interval.estimate)
        own_versions = self._experiment.collected[self._experiment.change].versions
        peak, base_peak = first.change.offer.peak_memory_bytes, first.base.offer.peak_memory_bytes
        change = TimeChange(
            seconds=seconds,
            baseline_seconds=base_seconds,
            statistic="median",
            interval=interval,
            tolerance=tolerance,
            baseline_runs=len(evidence.pairs),
            baseline_commit=self._base.commit,
            versions=version_differences(verdict.against.versions, own_versions),
        )
        return replace(
            verdict,
            change=change,
            memory=MemoryChange(MemoryFigures(peak), MemoryFigures(base_peak), tolerance),
            work=self._work(evidence),
            against=replace(verdict.against, seconds=base_seconds, ratios=evidence.ratios),
        )

    def _work(self, evidence: Evidence) -> WorkChange:
        assert self._experiment is not None
        return WorkChange(
            *evidence.work(),
            weights_for(evidence.pairs[0].change.offer.device, self._session.recorder.run),
            evidence.tolerance(self._options.tolerance),
            same_mlx=len({one.versions.get("MLX") for one in self._experiment.collected.values()}) == 1,
            baseline_commit=self._base.commit,
        )

    def _is_paired(self, item: pytest.Item) -> bool:
        return self._base.python is not None or not _is_built_in(item)

    def _accepted(self, benchmark: str) -> list[Acceptance]:
        return [one for one in self._acceptances if one.covers(benchmark)]

    def _run_pairs(self, items: list[pytest.Item]) -> None:
        options, started = self._options, self._config.invocation_params
        invocation = Invocation(
            working_tree=self._base.working_tree,
            rootdir=self._config.rootpath,
            folder=started.dir,
            arguments=(*self._shared_settings(items), *map(str, started.args)),
            test_paths=self._config.getoption("file_or_dir"),
            environ=self._config.stash.get(INITIAL_ENVIRON, os.environ),
            device=self._session.target.name,
            files=tuple(dict.fromkeys(item.path for item in items if not _is_built_in(item))),
            suite=any(map(_is_built_in, items)),
            has_cache=hasattr(self._config, "cache"),
            folder_first=getattr(sys.modules["__main__"].__spec__, "parent", None) == "pytest",
        )
        limits = Limits(
            options.tolerance,
            options.against_seconds,
            is_judged=lambda benchmark: not self._accepted(benchmark),
            has_more_work=lambda evidence: self._work(evidence).verdict == "more",
        )
        with scratch_folder() as scratch:
            base, change = self._base.side(scratch / "base"), self._change
            modified = self._base.modified()
            if not base.python and (files := changed_requirements(base, change, modified)):
                self._session.recorder.warn(explanations.same_packages(files))
            if self._base.is_the_change():
                self._session.recorder.warn(explanations.SAME_CODE)
            self._imports = OwnImports(**invocation.imports(change, base, ()))
            start = Launcher(invocation, (base, change), modified, scratch, limits.seconds)
            self._experiment = Experiment(base, change, start, limits)
            self._say(f"mlx: measuring the change and {base.name} in turns")
            self._experiment.run(
                [item.nodeid for item in items], lambda *now: self._say(explanations.progress(*now))
            )

    def _shared_settings(self, items: list[pytest.Item]) -> list[str]:
        """Return the arguments that make both sides measure alike, whatever each one's ini file says."""
        settings = {
            "tf32": {True: "on", False: "off", None: ""}[self._options.tf32],
            "isolate": self._options.isolate,
            "operators": any(item.nodeid.startswith(f"{SUITE_ID}::test_operator") for item in items),
        }
        covering = bool(self._config.getoption("cov_source", None))  # the sides would erase its data
        return [f"--override-ini=mlx_{name}={value}" for name, value in settings.items()] + [
            "--no-cov"
        ] * covering

    def _say(self, line: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(line)
            reporter.flush()


def _is_built_in(item: pytest.Item) -> bool:
    return item.nodeid.startswith(f"{SUITE_ID}::")


def _pooled(evidence: Evidence) -> Timing:
    """Return the change's turns in all pairs as one timing."""
    samples = tuple(rounded(one) for pair in evidence.pairs for one in pair.change.samples)
    first = evidence.pairs[0].change
    return Timing(samples, first.calls, first.offer.warmup_seconds, MemoryUse(first.offer.peak_memory_bytes))
