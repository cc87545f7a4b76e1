"""The working tree's benchmarks on any commit, each in a checkout of its own."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_mlx.bench.edits import with_edits
from pytest_mlx.bench.environment import start_run
from pytest_mlx.judge.trends import SMALLEST_WORK_STEP
from pytest_mlx.paired.driver import Driver, Limits, is_of, last_error
from pytest_mlx.paired.messages import Side
from pytest_mlx.paired.process import Launcher
from pytest_mlx.paired.sides import Invocation, is_within
from pytest_mlx.progress import Progress
from pytest_mlx.report.wording import worded
from pytest_mlx.repository import Repository
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Result


class Counted(NamedTuple):
    measurements: list[Measurement]
    errors: dict[str, str]  # by test: why it failed or was skipped


class Commits:
    def __init__(
        self, repository: Repository, invocation: Invocation, scratch: Path, say: Callable[[str], None]
    ) -> None:
        """Find the benchmarks that the arguments select in the working tree. Raises ValueError."""
        self.repository, self._say = repository, say
        self.crashes = 0  # how often a side has crashed or hung, which another try may not
        self._start = Launcher(invocation, scratch)
        with self._start(Side("the working tree", repository.root)) as worker:
            collected = worker.collected
        self.tests = collected.selected
        if not self.tests:
            raise ValueError("no selected test in the working tree uses mlx_benchmark")
        files = dict.fromkeys(invocation.rootdir / test.partition("::")[0] for test in self.tests)
        self.invocation = replace(invocation, files=tuple(files), ids=collected.ids)
        self.run = start_run(collected.hardware, repository.root, os.environ)  # what all commits share

    def digest(self) -> str:
        """Return a hash of the files that go to each commit."""
        root, paths = self.repository.root, self.invocation.benchmark_paths()
        digest = hashlib.sha256()
        for file in sorted({*paths, *self.repository.working_files()}):
            if is_within(file, paths) and (root / file).is_file():
                digest.update(os.fsencode(file) + hashlib.sha256((root / file).read_bytes()).digest())
        return digest.hexdigest()

    def count(self, commit: str) -> Counted:
        """Count in one fresh process."""
        with self._side(commit) as side:
            driver = self._driver(side, side, Limits(0, timed=False, by_call=False), lambda line: None)
            found = driver.count(self.tests)
        self.crashes += driver.has_crashed
        errors = {}
        for test in self.tests:
            # One that reads its timings is skipped after its benchmark.
            if driver.failures.get((side, test)) or not any(is_of(test, one.id) for one in found):
                errors[test] = last_error(driver.ending(side, test) or "it reaches no benchmark", side)
        return Counted([one for one in found if not any(is_of(test, one.id) for test in errors)], errors)

    def compare(
        self, base: str, commit: str, limits: Limits, benchmarks: Collection[str] = ()
    ) -> dict[str, Result]:
        """Judge a commit's benchmarks, or only these, as --mlx-against would. Return them and their rates.

        A result that could not be compared has no `against`, and its finding says why.
        """
        tests = {name: next(test for test in self.tests if is_of(test, name)) for name in benchmarks}
        limits = replace(
            limits, work_tolerance=SMALLEST_WORK_STEP, is_confirmed=lambda finding: finding.is_step
        )
        if benchmarks:
            limits = replace(limits, is_judged=tests.__contains__)
        with self._side(base) as old, self._side(commit) as new:
            driver = self._driver(old, new, limits, self._say)
            driver.run(list(dict.fromkeys(tests.values())) or self.tests)
        self.crashes += driver.has_crashed
        if not benchmarks:
            tests = {evidence.id: evidence.test for evidence in driver.benchmarks.values()}
            tests |= {test: test for test in self.tests if test not in tests.values()}
        results = []
        for name, test in tests.items():
            evidence = driver.evidence(name, test)
            results += (
                [Result(name, None, findings=(evidence.gap,))] if evidence.gap else driver.results(evidence)
            )
        return {result.id: worded(with_edits(result, self.repository, commit)) for result in results}

    def _driver(self, base: Side, change: Side, limits: Limits, say: Callable[[str], None]) -> Driver:
        progress, options = Progress(say), {**self.invocation.options, "count_only": not limits.timed}
        invocation = replace(self.invocation, options=options)
        start = replace(
            self._start, invocation=invocation, limit_seconds=limits.seconds, while_waiting=progress.tick
        )
        return Driver(base, change, start, limits, progress)

    @contextlib.contextmanager
    def _side(self, commit: str) -> Iterator[Side]:
        """Yield a commit's code with the working tree's benchmarks. Raises GitError."""
        with tempfile.TemporaryDirectory(dir=self._start.scratch) as folder:
            yield self.invocation.with_benchmarks(
                self.repository, commit, Path(folder), f"commit {commit[:10]}"
            )
