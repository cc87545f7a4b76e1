"""The working tree's benchmarks on any commit, each in a checkout of its own."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_mlx.paired import alone
from pytest_mlx.paired.experiment import Experiment, Limits
from pytest_mlx.paired.process import Launcher
from pytest_mlx.paired.progress import Progress
from pytest_mlx.paired.repository import Repository
from pytest_mlx.paired.sides import Invocation, Side


class Commits:
    def __init__(self, repository: Repository, invocation: Invocation, scratch: Path) -> None:
        """Find the benchmarks that the arguments select in the working tree. Raises SideError."""
        self._repository = repository
        with Launcher(invocation, scratch)(Side("the working tree", repository.root)) as worker:
            self.tests = worker.collected.tests
        files = dict.fromkeys(invocation.rootdir / test.partition("::")[0] for test in self.tests)
        self._start = Launcher(replace(invocation, files=tuple(files)), scratch)

    @contextlib.contextmanager
    def side(self, commit: str) -> Iterator[Side]:
        """Yield a commit's code with the working tree's benchmarks. Raises GitError."""
        folder, name = Path(tempfile.mkdtemp(dir=self._start.scratch)), f"commit {commit[:10]}"
        try:
            yield self._start.invocation.with_benchmarks(self._repository, commit, folder, name)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def count(self, side: Side, tests: Sequence[str] | None = None) -> alone.Counted:
        """Count work and memory in one fresh process."""
        start = self._start.of(replace(self._start.invocation, count_only=True))
        return alone.count(start, side, tests or self.tests)

    def time(
        self,
        base: Side,
        change: Side,
        limits: Limits,
        tests: Sequence[str] | None = None,
        progress: Progress | None = None,
    ) -> Experiment:
        """Time two sides in turns. A benchmark that does not run on one of them has a `gap`."""
        start = self._start.of(self._start.invocation, limits.seconds)
        experiment = Experiment(base, change, start, limits, progress)
        experiment.run(tests or self.tests)
        return experiment
