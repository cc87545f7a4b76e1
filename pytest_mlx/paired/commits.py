"""Comparing commits with a good one, each in a checkout of its own."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from pytest_mlx.paired.evidence import Evidence
from pytest_mlx.paired.experiment import Experiment, Limits
from pytest_mlx.paired.process import Launcher
from pytest_mlx.paired.repository import Repository
from pytest_mlx.paired.sides import Invocation, Side


class CommitComparer:
    def __init__(
        self, repository: Repository, good: str, invocation: Invocation, limits: Limits, scratch: Path
    ) -> None:
        self._repository, self._good, self._invocation = repository, good, invocation
        self._limits, self._scratch = limits, scratch
        self._base = self._check_out(good, scratch / "good")

    def compare(self, commit: str, only: Evidence | None = None) -> Collection[Evidence]:
        """Measure the benchmarks that the arguments select at a commit, or only one. Raises SideError."""
        folder = self._scratch / "other"
        try:
            sides = self._base, self._check_out(commit, folder)
            modified = self._repository.modified(self._good, commit)
            start = Launcher(self._invocation, sides, modified, folder, self._limits.seconds)
            if only:
                tests: Collection[str] = [only.test]
            else:
                with start(sides[1]) as worker:
                    tests = worker.collected.tests
            files = dict.fromkeys(self._invocation.rootdir / test.partition("::")[0] for test in tests)
            start = replace(start, invocation=replace(self._invocation, files=tuple(files)))
            is_judged: Callable[[str], bool] = only.id.__eq__ if only else self._limits.is_judged
            experiment = Experiment(*sides, start, replace(self._limits, is_judged=is_judged))
            experiment.run(list(tests), lambda pair, undecided: None)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return [experiment.evidence(only.id, only.test)] if only else experiment.benchmarks.values()

    def _check_out(self, commit: str, folder: Path) -> Side:
        self._repository.check_out(commit, tree := folder / "tree" / self._repository.root.name)
        return Side(f"commit {commit[:10]}", tree)
