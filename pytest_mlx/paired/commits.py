"""The working tree's benchmarks on any commit, each in a checkout of its own."""

import contextlib
import functools
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_mlx.bench.environment import start_run
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.paired import alone, explanations, layout
from pytest_mlx.paired.commit_results import compared_results, counted_result
from pytest_mlx.paired.experiment import Experiment, Limits
from pytest_mlx.paired.process import Launcher
from pytest_mlx.paired.progress import Progress
from pytest_mlx.paired.repository import Repository
from pytest_mlx.paired.sides import Invocation, Side
from pytest_mlx.results.records import Result, Run, selects


class Commits:
    def __init__(
        self, repository: Repository, invocation: Invocation, scratch: Path, say: Callable[[str], None]
    ) -> None:
        """Find the benchmarks that the arguments select in the working tree. Raises ValueError."""
        self.repository, self._scratch, self._say = repository, scratch, say
        with Launcher(invocation, scratch)(Side("the working tree", repository.root)) as worker:
            self.tests = worker.collected.tests
        if not self.tests:
            raise ValueError("no selected test in the working tree uses mlx_benchmark")
        files = dict.fromkeys(invocation.rootdir / test.partition("::")[0] for test in self.tests)
        self.invocation = replace(invocation, files=tuple(files))

    @functools.cached_property
    def run(self) -> Run:
        """The machine, versions and conditions that all commits share."""
        return start_run(detect_hardware(), self.repository.root, os.environ)

    def digest(self) -> str:
        """Return a hash of the files that go to each commit."""
        root, paths = self.repository.root, self.invocation.benchmark_paths()
        digest = hashlib.sha256()
        for file in sorted({*paths, *self.repository.working_files()}):
            if layout.is_within(file, paths) and (root / file).is_file():
                digest.update(os.fsencode(file) + hashlib.sha256((root / file).read_bytes()).digest())
        return digest.hexdigest()

    def count(self, commit: str) -> tuple[dict[str, Result], dict[str, str]]:
        """Count in one fresh process. Return the results by id, and the errors by test."""
        start = Launcher(replace(self.invocation, count_only=True), self._scratch)
        with self._side(commit) as side:
            counted = alone.count(start, side, self.tests)
        errors = {
            test: explanations.last_error(output.replace(f"{side.tree}{os.sep}", ""))
            for test, output in counted.errors.items()
        }
        offers = itertools.chain(*counted.offers.values())
        return {offer.id: counted_result(offer) for offer in offers}, errors

    def compare(
        self, base: str, commit: str, limits: Limits, benchmarks: Collection[str] = ()
    ) -> dict[str, Result]:
        """Judge a commit's benchmarks, or only these, as --mlx-against would. Return them and their rates.

        A result that could not be compared has no `against`, and says why in its `reason`.
        """
        tests = {name: next(test for test in self.tests if selects(test, name)) for name in benchmarks}
        if benchmarks:
            limits = replace(limits, is_judged=tests.__contains__)
        invocation, progress = replace(self.invocation, count_only=not limits.timed), Progress(self._say)
        start = Launcher(invocation, self._scratch, limits.seconds, progress.tick)
        with self._side(base) as old, self._side(commit) as new:
            experiment = Experiment(old, new, start, limits, progress)
            experiment.run(list(dict.fromkeys(tests.values())) or self.tests)
        if not benchmarks:
            tests = {evidence.id: evidence.test for evidence in experiment.benchmarks.values()}
            tests |= {test: test for test in self.tests if test not in tests.values()}
        return {
            result.id: result
            for name, test in tests.items()
            for result in compared_results(experiment.evidence(name, test), base, self.run)
        }

    @contextlib.contextmanager
    def _side(self, commit: str) -> Iterator[Side]:
        """Yield a commit's code with the working tree's benchmarks. Raises GitError."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield self.invocation.with_benchmarks(
                self.repository, commit, Path(folder), f"commit {commit[:10]}"
            )
