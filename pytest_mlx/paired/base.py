"""What --mlx-against and --mlx-against-python name, checked before anything is measured."""

import contextlib
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pytest

from pytest_mlx.files import BadFileError
from pytest_mlx.options import Options
from pytest_mlx.paired.messages import Side
from pytest_mlx.paired.sides import find_interpreter
from pytest_mlx.repository import GitError, Repository
from pytest_mlx.results.records import Acceptance, parse_time
from pytest_mlx.results.result_file import ACCEPTED, read_acceptance


@dataclass(frozen=True)
class Base:
    working_tree: Path
    repository: Repository | None
    commit: str | None  # None if the base is the working tree in another environment
    python: str | None

    def side(self, folder: Path) -> Side:
        """Return the base as a side. A commit is checked out in the folder."""
        if not (self.repository and self.commit):
            return Side(f"the base ({self.python})", self.working_tree, python=self.python)
        self.repository.check_out(self.commit, tree := folder / self.working_tree.name)
        return Side(f"the base ({self.commit[:10]})", tree, self.commit, self.python)

    def changed(self) -> list[str]:
        return self.repository.changed(self.commit) if self.repository and self.commit else []

    def is_the_change(self) -> bool:
        return bool(
            self.repository and self.commit and not self.python and self.repository.is_at(self.commit)
        )

    def new_acceptances(self, history: Path) -> Iterator[Acceptance]:
        """Yield those that came with the change. Once one is merged, it excuses nothing more."""
        for file in filter(Path.is_file, sorted(history.resolve().glob(f"{ACCEPTED}/[!.]*"))):
            with contextlib.suppress(BadFileError):  # the history names it in a warning
                if self._lacks(acceptance := read_acceptance(file), file):
                    yield acceptance

    def _lacks(self, acceptance: Acceptance, file: Path) -> bool:
        repository, commit = self.repository, self.commit or "HEAD"
        if repository is None:  # the base is an environment, and as old as its interpreter
            return parse_time(acceptance.time).timestamp() >= Path(str(self.python)).lstat().st_mtime
        if file.is_relative_to(repository.root) and not repository.answer("check-ignore", str(file)):
            return file not in repository.files(commit, file.parent)
        # No commit will ever hold it.
        return parse_time(acceptance.time) >= datetime.fromisoformat(repository.describe(commit, "%cI"))


def find_base(options: Options, rootdir: Path) -> Base:
    repository = commit = None
    try:
        found = Repository.around(rootdir)
        found.commit("HEAD")
        repository, commit = found, options.against and found.merge_base(options.against)
    except GitError as error:
        if options.against:
            raise pytest.UsageError(f"--mlx-against: {error}") from None
    try:
        python = find_interpreter(options.against_python) if options.against_python else None
    except ValueError as error:
        raise pytest.UsageError(f"--mlx-against-python: {error}") from None
    tree = repository.root if repository else rootdir.resolve()
    for flag, paths in (("source", options.against_source), ("helpers", options.against_helpers)):
        for path in paths:
            if not (path.exists() and path.resolve().is_relative_to(tree)):
                raise pytest.UsageError(f"--mlx-against-{flag}: {tree} does not hold {path}")
            if flag == "source" and not path.is_dir():
                raise pytest.UsageError(f"--mlx-against-source: {path} is not a folder")
    return Base(tree, repository, commit, python)


def changed_requirements(base: Side, change: Side, changed: list[str]) -> list[str]:
    """Return the files in which the sides ask for different packages."""
    return [
        name
        for name in changed
        if (file := Path(name)).match("*requirements*.txt")
        or file.suffix == ".lock"
        or file.name == "pyproject.toml"
        if (change.tree / name).is_file()
        and _requirements(base.tree / name) != _requirements(change.tree / name)
    ]


def _requirements(file: Path) -> object:
    text = file.read_text("utf-8-sig", "replace")
    with contextlib.suppress(ValueError):
        if file.name == "pyproject.toml":
            return tomllib.loads(text).get("project", {}).get("dependencies")
    return text
