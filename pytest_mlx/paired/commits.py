"""The working tree's benchmarks on any commit, each in a checkout of its own."""

import contextlib
import hashlib
import importlib.metadata
import os
import tempfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_mlx.bench.edits import with_edits
from pytest_mlx.bench.environment import start_run
from pytest_mlx.bench.vanished import is_of
from pytest_mlx.machine import machine_key
from pytest_mlx.paired.driver import Driver, Limits, last_error
from pytest_mlx.paired.messages import Side
from pytest_mlx.paired.process import WorkerProcess
from pytest_mlx.paired.sides import Invocation, is_within
from pytest_mlx.progress import Progress
from pytest_mlx.report.wording import worded
from pytest_mlx.repository import Repository
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Result

_VARIABLES = ("MLX_", "PYTEST_MLX_", "PYTEST_ADDOPTS", "PYTHONPATH")


class Commits:
    def __init__(self, invocation: Invocation, limits: Limits, progress: Progress) -> None:
        """Find the benchmarks that the arguments select in the working tree. Raises ValueError."""
        self.repository, self.limits, self._progress = Repository(invocation.working_tree), limits, progress
        self.has_crashed = False  # whether a side has crashed or hung, which another try may not
        side = Side("the working tree", invocation.working_tree)
        with WorkerProcess(side, invocation, limits.seconds, progress.tick) as worker:
            collected = worker.collected
        self.tests = collected.selected
        if not self.tests:
            raise ValueError("no selected test in the working tree uses mlx_benchmark")
        files = dict.fromkeys(invocation.rootdir / test.partition("::")[0] for test in self.tests)
        self.invocation = replace(invocation, files=tuple(files), ids=collected.ids)
        self.run = start_run(collected.hardware, side.tree, os.environ)  # what all commits share

    def digest(self, first: str) -> str:
        """Return a hash of all that a commit's figures depend on, in a timeline that begins at `first`."""
        root, run, invocation = self.repository.root, self.run, self.invocation
        paths = invocation.benchmark_paths()
        files = [
            file for file in sorted({*paths, *self.repository.working_files()}) if is_within(file, paths)
        ]
        facts = [
            first,
            {file: zlib.crc32((root / file).read_bytes()) for file in files if (root / file).is_file()},
            [self.tests, invocation.arguments, invocation.folder_first, invocation.options],
            [self.limits.seconds, self.limits.timed, machine_key(run.hardware), run.versions, run.method],
            sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions()),
            sorted(variable for variable in os.environ.items() if variable[0].startswith(_VARIABLES)),
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def count(self, commit: str) -> tuple[list[Measurement], dict[str, str]]:
        """Count in one fresh process. Also return, by test, why it failed or was skipped."""
        with self._side(commit) as side:
            driver = Driver(side, side, self.invocation, Limits(0, timed=False), Progress(lambda line: None))
            found = driver.count(self.tests)
        self.has_crashed |= driver.has_crashed
        errors = {}
        for test in self.tests:
            # One that reads its timings is skipped after its benchmark.
            if driver.failures.get((side, test)) or not any(is_of(test, one.id) for one in found):
                errors[test] = last_error(driver.ending(side, test) or "it reaches no benchmark", side)
        return [one for one in found if not any(is_of(test, one.id) for test in errors)], errors

    def compare(
        self, base: str, commit: str, benchmarks: Collection[str] = (), fewest_pairs: bool = False
    ) -> Iterator[Result]:
        """Judge a commit's benchmarks, or only these, as --mlx-against would. Yield them and their rates.

        A result that could not be compared has no `against`, and its finding says why.
        """
        tests = [test for test in self.tests if any(is_of(test, name) for name in benchmarks or self.tests)]
        limits = replace(self.limits, is_judged=lambda name: not benchmarks or name in benchmarks)
        with self._side(base) as old, self._side(commit) as new:
            driver = Driver(old, new, self.invocation, limits, self._progress)
            if fewest_pairs:
                driver.seconds_left = 0
            driver.run(tests)
        self.has_crashed |= driver.has_crashed
        for test in tests:
            for name in [name for name in benchmarks or driver.benchmarks if is_of(test, name)] or [test]:
                evidence = driver.evidence(name, test)
                rows = (
                    [Result(name, None, findings=(evidence.gap,))]
                    if evidence.gap
                    else driver.results(evidence)
                )
                yield from (worded(with_edits(row, self.repository, commit)) for row in rows)

    @contextlib.contextmanager
    def _side(self, commit: str) -> Iterator[Side]:
        """Yield a commit's code with the working tree's benchmarks. Raises GitError."""
        with tempfile.TemporaryDirectory(dir=self.invocation.scratch) as folder:
            side = Side(f"commit {commit[:10]}", Path(folder, self.repository.root.name), commit)
            yield self.invocation.with_benchmarks(side)
