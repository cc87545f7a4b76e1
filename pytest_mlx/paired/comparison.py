"""The change against its base: on the base's own benchmarks, and then on those that only the change has."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_mlx.paired.base import Base
from pytest_mlx.paired.evidence import Absent, Evidence
from pytest_mlx.paired.experiment import Experiment, Limits
from pytest_mlx.paired.process import Launcher, SideError
from pytest_mlx.paired.progress import Progress
from pytest_mlx.paired.sides import Side

_FIXTURE = b"mlx_benchmark"


class Comparison:
    def __init__(self, base: Base, start: Launcher, limits: Limits, progress: Progress) -> None:
        self._base, self._start, self._limits, self._progress = base, start, limits, progress
        self.change = Side("the change", base.working_tree)
        self.base = base.side(start.scratch / "base")
        self.dropped: list[str] = []  # the tests and benchmarks that only the base has
        self.edited: set[str] = set()  # the tests whose file the base has in another version
        self._experiments: list[Experiment] = []

    def run(self, files: dict[str, Path | None]) -> None:
        """Measure these tests, each given with its file unless it is built in. Raises SideError."""
        repository, commit, invocation = self._base.repository, self._base.commit, self._start.invocation
        tests = [
            test for test, file in files.items() if not file or invocation.place(file, self.base).exists()
        ]
        lacking, limits = [test for test in files if test not in tests], self._limits
        self.edited = {
            test
            for test in tests
            if (file := files[test])
            and not filecmp.cmp(file, invocation.place(file, self.base), shallow=False)
        }
        if tests:
            own = self._run(self.base, tests, limits, f"the change and {self.base.name}")
            lacking += own.lacking(tests)
            self.dropped += own.dropped()
            limits = replace(limits, seconds=own.seconds_left)
        if not (repository and commit):
            return
        self.dropped += self._in_dropped_files(repository.changed(commit))

        def is_judged(benchmark: str) -> bool:
            known = own.benchmarks.get(benchmark) if tests else None
            return (not known or known.base_lacks_a_part) and self._limits.is_judged(benchmark)

        if lacking := [test for test in lacking if files[test]]:
            side = invocation.with_benchmarks(
                repository, commit, self._start.scratch / "lent", self.base.name
            )
            side, limits = replace(side, python=self.base.python), replace(limits, is_judged=is_judged)
            self._run(side, lacking, limits, f"the change's new benchmarks on it and on {side.name}")

    def evidence(self, benchmark: str, test: str, rate_of: str | None = None) -> Evidence:
        """Return what the base's own benchmark has shown; if it has none, what the change's has."""
        found = Evidence(benchmark, test, self.base, self._limits.tolerance, gap=Absent())
        for experiment in self._experiments:
            if found.base_lacks_it and test in experiment.tests:
                found = experiment.evidence(rate_of or benchmark, test)
                if rate_of and not found.gap:
                    found = found.rates.get(benchmark) or replace(found, pairs=[], gap=Absent())
        return found

    def versions(self, is_base: bool) -> dict[str, str]:
        """Return a side's versions of MLX and the like; none if it has never started."""
        for experiment in self._experiments:
            if collected := experiment.collected.get(experiment.base if is_base else experiment.change):
                return collected.versions
        return {}

    def _run(self, base: Side, tests: Sequence[str], limits: Limits, what: str) -> Experiment:
        self._progress.say(f"mlx: measuring {what} in turns" if limits.timed else f"mlx: counting {what}")
        self._experiments.append(
            experiment := Experiment(base, self.change, self._start, limits, self._progress)
        )
        experiment.run(tests)
        return experiment

    def _in_dropped_files(self, changed: list[str]) -> Sequence[str]:
        """Return the base's benchmarks in files that the change has deleted, or left without any."""

        def has_benchmarks(file: Path) -> bool:
            return file.is_file() and _FIXTURE in file.read_bytes()

        invocation = self._start.invocation
        files = tuple(
            file
            for name in changed
            if (file := self.change.tree / name).suffix == ".py" and file.is_relative_to(invocation.rootdir)
            if file not in (invocation.files or ()) and file.name != "conftest.py"
            if has_benchmarks(self.base.tree / name) and not has_benchmarks(file)
        )
        if not files:
            return []
        try:
            with self._start.of(replace(invocation, files=files, suite=False))(self.base) as worker:
                return worker.collected.tests
        except SideError:
            return [file.relative_to(invocation.rootdir).as_posix() for file in files]
