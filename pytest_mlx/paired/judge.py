"""--mlx-against: the pairs run before the first test, and each benchmark then collects its verdict."""

from collections.abc import Callable, Generator
from dataclasses import asdict, replace

import mlx.core as mx
import pytest

from pytest_mlx.judge.memory import MemoryChange, MemoryFigures
from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.judge.work import WorkChange, weights_for
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.session import Benchmarking, is_benchmark
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.memory import MemoryUse
from pytest_mlx.measure.timing import Timing, rounded
from pytest_mlx.paired import explanations
from pytest_mlx.paired.base import changed_requirements, find_base
from pytest_mlx.paired.comparison import Comparison
from pytest_mlx.paired.evidence import Evidence, Unfinished
from pytest_mlx.paired.experiment import Limits
from pytest_mlx.paired.launch import OwnImports
from pytest_mlx.paired.matching import by_shared_id
from pytest_mlx.paired.process import Launcher, SideError, scratch_folder
from pytest_mlx.paired.progress import Progress
from pytest_mlx.paired.repository import GitError
from pytest_mlx.paired.sides import invocation_of, is_built_in
from pytest_mlx.results.records import Acceptance, Against


class PairedJudge:
    _comparison: Comparison

    def __init__(self, config: pytest.Config, session: Benchmarking) -> None:
        self._config, self._session, self._options = config, session, session.options
        self._base = find_base(self._options, config.rootpath)
        self._acceptances = list(self._base.new_acceptances(self._options.history))
        self._by_call = self._options.against_turns == "call" and not self._options.count_only
        self._tests: set[str] = set()  # those that the pairs have run
        session.known_work = self._known_work

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = [item for item in session.items if is_benchmark(item) and self._is_paired(item)]
        stopping = session.testsfailed and not self._config.getoption("continue_on_collection_errors")
        if not items and not stopping:
            if self._options.suite == "only":
                raise pytest.UsageError(explanations.NOTHING_TO_COMPARE)
            # One workflow serves every project, also one that has no benchmark of its own yet.
            self._session.recorder.warn(explanations.NOTHING_TO_COMPARE)
        if not stopping:  # with no benchmark left, the dropped ones are still named
            _ = self._session.recorder.run  # its conditions are read before the machine is busy
            try:
                self._run_pairs(items)
            except (SideError, GitError) as error:
                raise pytest.UsageError(f"--mlx-against: {error}") from None
        return (yield)

    def __call__(self, benchmark: Benchmark, time: Callable[[], Timing]) -> tuple[Timing, Verdict | None]:
        if not self._is_paired(benchmark.item):
            return self._session.default_judge(benchmark, time)
        accepted = self._accepted(benchmark.id)
        evidence = self._evidence(benchmark, must_run=not accepted)
        self._check_install()

        compared = not (evidence.gap or accepted)
        history: Verdict | None = None
        if self._options.save:  # a saved run is measured like the others, and hands on what they need
            timing, history = self._session.default_judge(benchmark, time)
        else:
            timing = (_pooled(evidence, benchmark) if compared else None) or time()
        reason = None if accepted else explanations.reason(evidence, bool(benchmark.rate_of), self._by_call)
        if compared and not benchmark.rate_of and self._test_may_be_the_cause(evidence):
            reason = "; ".join(filter(None, [reason, explanations.EDITED]))
        versions, borrowed = (
            self._comparison.versions(is_base=True),
            compared and bool(evidence.base.borrowed),
        )
        against = Against(self._base.commit, versions, self._base.python, borrowed=borrowed)
        verdict = Verdict(
            timed=self._session.timing,
            against=against,
            reason=reason,
            accepted_reason="; ".join(acceptance.reason for acceptance in accepted) or None,
            anchor=history.anchor if history else None,
            acceptances=history.acceptances if history else (),
        )
        if compared and timing.samples:
            verdict = evidence.with_time(verdict, timing.seconds, self._comparison.versions(is_base=False))
        if benchmark.rate_of:  # work and memory belong to the call, which has a verdict of its own
            return timing, verdict
        if compared:
            return timing, replace(verdict, work=self._work(evidence), memory=evidence.memory())
        weights = weights_for(benchmark.target.name, self._session.recorder.run)
        work = WorkChange(benchmark.work, None, weights, self._options.tolerance)
        memory = MemoryChange(MemoryFigures.of(timing.memory), None, self._options.tolerance)
        return timing, replace(verdict, work=work, memory=memory)

    def _known_work(self, benchmark: str, item: pytest.Item) -> Work | None:
        """Spare this process a count that the change's worker has made. A saved run makes its own."""
        if item.nodeid not in self._tests or self._options.save or self._accepted(benchmark):
            return None
        evidence = self._comparison.evidence(benchmark, item.nodeid)
        work = None if evidence.gap else evidence.offer.work
        return work if work and work.repeatable else None

    def _evidence(self, benchmark: Benchmark, must_run: bool) -> Evidence:
        """Fail the test if a side could not measure it with a benchmark of its own."""
        if benchmark.item.nodeid not in self._tests:
            pytest.fail(explanations.NOT_COLLECTED, pytrace=False)
        evidence = self._comparison.evidence(benchmark.id, benchmark.item.nodeid, benchmark.rate_of)
        if isinstance(gap := evidence.gap, Unfinished) and must_run:
            if not gap.side.borrowed or evidence.pairs:
                pytest.fail(explanations.unfinished(gap, benchmark.id, self._by_call), pytrace=False)
            self._session.recorder.warn(explanations.cannot_borrow(gap, self._by_call))
        return evidence

    def _test_may_be_the_cause(self, evidence: Evidence) -> bool:
        """The workload does not show what a closure holds, so a resized input passes for a change in work."""
        is_edited = evidence.test in self._comparison.edited and not evidence.base.borrowed
        return is_edited and self._work(evidence).verdict in ("more", "less")

    def _check_install(self) -> None:
        if stale := self._imports.stale():
            if self._options.save:
                pytest.fail(f"not saved: {explanations.stale(stale)}", pytrace=False)
            self._session.recorder.warn(explanations.stale(stale))

    def _work(self, evidence: Evidence) -> WorkChange:
        base, change = (self._comparison.versions(is_base).get("MLX") for is_base in (True, False))
        return WorkChange(
            *evidence.work(),
            weights_for(evidence.offer.device, self._session.recorder.run),
            evidence.tolerance,
            same_mlx=base == change,
            baseline_commit=self._base.commit,
        )

    def _is_paired(self, item: pytest.Item) -> bool:
        return self._base.python is not None or not is_built_in(item)

    def _accepted(self, benchmark: str) -> list[Acceptance]:
        return [acceptance for acceptance in self._acceptances if acceptance.covers(benchmark)]

    def _run_pairs(self, items: list[pytest.Item]) -> None:
        options, session, base = self._options, self._session, self._base
        invocation = invocation_of(self._config, items, base.working_tree, session.target.name)
        limits = Limits(
            options.tolerance,
            options.against_seconds,
            timed=not options.count_only,
            by_call=self._by_call,
            profile=options.profile,
            coordinator_bytes=mx.get_active_memory() + mx.get_cache_memory(),
            is_judged=lambda benchmark: not self._accepted(benchmark),
            has_more_work=lambda evidence: self._work(evidence).verdict == "more",
        )
        progress = Progress(self._say)
        with scratch_folder() as scratch:
            start = Launcher(invocation, scratch, limits.seconds, progress.tick, session.hardware)
            self._comparison = comparison = Comparison(base, start, limits, progress)
            if not base.python and (
                files := changed_requirements(comparison.base, comparison.change, base.changed())
            ):
                session.recorder.warn(explanations.same_packages(files))
            if items and base.is_the_change():
                session.recorder.warn(explanations.SAME_CODE)
            self._imports = OwnImports(**invocation.imports(comparison.change))
            tests = by_shared_id(items, scratch)
            comparison.run({test: None if is_built_in(item) else item.path for test, item in tests.items()})
        self._tests = {item.nodeid for item in items}
        session.recorder.add_vanished(comparison.dropped)

    def _say(self, line: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(line)
            reporter.flush()


def _pooled(evidence: Evidence, benchmark: Benchmark) -> Timing | None:
    """Return the change's turns in all pairs as one timing; None if this process must measure for itself."""
    first, offer = evidence.pairs[0].change, evidence.offer
    assert offer.memory is not None
    # A bounded cache looks like a leak until it is full, which takes longer than a pair.
    if offer.memory.leak_bytes or offer.workload != benchmark.identity:
        return None
    samples = tuple(rounded(seconds) for pair in evidence.pairs for seconds in pair.change.samples)
    memory = MemoryUse(**asdict(offer.memory))
    warmup_seconds = offer.plan.warmup_seconds if offer.plan else 0.0
    unevaluated = any(pair.change.unevaluated for pair in evidence.pairs)
    return Timing(samples, first.calls, warmup_seconds, memory, unevaluated=unevaluated)
