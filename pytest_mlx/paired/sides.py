"""The two sides of a comparison: each one's files, interpreter and pytest command."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_mlx.files import BadFileError
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.options import INITIAL_ENVIRON, SUITE_ID, Options, get_options, is_built_in
from pytest_mlx.paired.messages import PROTOCOL, Side
from pytest_mlx.repository import GitError, Repository
from pytest_mlx.results.records import Acceptance, parse_time
from pytest_mlx.results.result_file import ACCEPTED, read_acceptance

_CHECK = "from pytest_mlx.paired.messages import PROTOCOL; import pytest, mlx.core; print(PROTOCOL)"
_CHECK_SECONDS = 60
_TEST_FOLDERS = ("test", "tests")
_BENCHMARK_FOLDERS = (*_TEST_FOLDERS, "bench", "benches", "benchmark", "benchmarks", "perf")
_SETTINGS = (
    *("conftest.py", "pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)
_NOT_SOURCE = {"build", "dist", "node_modules", "site-packages", "dist-packages"}


@dataclass(frozen=True)
class Invocation:
    """The user's pytest command, as it applies to the working tree."""

    working_tree: Path
    rootdir: Path
    folder: Path  # the current one
    arguments: tuple[str, ...]
    test_paths: Collection[str]  # those of the arguments that name tests
    environ: Mapping[str, str]  # from before the change's conftest.py, whose settings are not the base's
    scratch: Path  # for checkouts, and for the workers' temporary files
    hardware: dict[str | None, HardwareInfo] = field(default_factory=dict)  # by interpreter, once probed
    options: Mapping[str, Any] = field(default_factory=dict)  # in which the sides must not differ
    files: tuple[Path, ...] | None = None  # to collect; None to obey the arguments
    optional: tuple[Path, ...] = ()  # further files, which need not be collectable, but may hold benchmarks
    ids: Mapping[str, str] = field(default_factory=dict)  # the tests', by what identifies one in any process
    has_cache: bool = False  # pytest's, in which the sides must not write
    folder_first: bool = False  # on sys.path, as under `python -m pytest`
    source_folders: tuple[Path, ...] = ()  # see --mlx-against-source
    helpers: tuple[Path, ...] = ()  # see --mlx-against-helpers
    randomly_seed: int = 0  # for pytest-randomly

    def place(self, path: Path, side: Side) -> Path:
        """Return a side's version of a path. One outside the working tree is shared."""
        real = path.resolve()
        inside = real.is_relative_to(self.working_tree)
        return side.tree / real.relative_to(self.working_tree) if inside else path

    def benchmark_paths(self) -> set[Path]:
        """Return the files and folders that belong to the benchmarks, from the tree's root."""
        (rootdir,) = self._from_root([self.rootdir])
        files = self._from_root(self.files or ())
        paths = {*files, *self._from_root(self.helpers)}
        for file in files:
            paths.update(folder / name for folder in file.parents for name in _SETTINGS)
            folders = [folder for folder in file.parents if folder.is_relative_to(rootdir)]
            paths.update(folder / name for folder in folders for name in _TEST_FOLDERS)
            paths.update([folder for folder in folders[:-1] if folder.name.lower() in _BENCHMARK_FOLDERS][:1])
        return paths

    def edited_helpers(self, commit: str) -> tuple[str, ...]:
        """Return the modules among the benchmarks' paths of which a commit has another version."""
        tests, paths = self._from_root([*(self.files or ()), *self.optional]), self.benchmark_paths()
        return tuple(
            str(file)
            for file in Repository(self.working_tree).changed(commit)
            if file.suffix == ".py"
            and file not in tests
            and file.name != "conftest.py"
            and is_within(file, paths)
        )

    def with_benchmarks(self, side: Side) -> Side:
        """Check out a side's commit in its tree, with the working tree's benchmarks in place of its own."""
        assert side.commit is not None
        repository, paths = Repository(self.working_tree), self.benchmark_paths()
        repository.check_out(side.commit, side.tree)
        # A test file counts even if git ignores it.
        files = [*repository.working_files(), *self._from_root(self.files or ())]
        _replace_paths(side.tree, paths, self.working_tree, files)
        return replace(side, borrowed=frozenset(paths), helpers=self.edited_helpers(side.commit))

    def test_files(self, side: Side) -> list[str]:
        """Return those that the side has."""
        files = (self.place(file, side) for file in (*(self.files or ()), *self.optional))
        return [str(file) for file in files if file.exists()]

    def arguments_for(self, side: Side, scratch: Path) -> list[str]:
        return [
            f"--rootdir={self.place(self.rootdir, side)}",
            *[f"--override-ini=cache_dir={scratch / 'cache'}"] * self.has_cache,
            "--assert=plain",  # pytest's import hook would go ahead of ours
            "--capture=no",  # so that a crash leaves its output behind
            *self.test_files(side)[:1],  # by which pytest finds its settings, if the user's paths are all new
            *(self._argument(word, side) for word in self.arguments),
        ]

    def imports(self, side: Side) -> dict[str, Any]:
        """Return the arguments of a side's OwnImports."""
        folders = (folder for path in (self.rootdir / "_", *(self.files or ())) for folder in path.parents)
        projects = dict.fromkeys(
            one for one in map(Path.resolve, folders) if one.is_relative_to(self.working_tree)
        )
        modules = self._working_modules
        if side.tree != self.working_tree:
            modules = modules | _modules(side.tree, self._from_root(self.source_folders))
        return {
            "tree": str(side.tree),
            "working_tree": str(self.working_tree),
            "projects": list(map(str, projects)),
            "modules": modules,
            "declared": bool(self.source_folders),
            "own_environment": side.python is not None,
        }

    @functools.cached_property
    def _working_modules(self) -> dict[str, str]:
        return _modules(self.working_tree, self._from_root(self.source_folders))

    def _from_root(self, paths: Iterable[Path]) -> list[Path]:
        real = map(Path.resolve, paths)
        return [one.relative_to(self.working_tree) for one in real if one.is_relative_to(self.working_tree)]

    def _argument(self, word: str, side: Side) -> str:
        """Point a path at the side's own file. If it has none, as of ignored data, the user's is shared."""
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        name, colons, rest = value.partition("::")
        path = self.folder / name
        if not name or not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a long -k expression
            return word
        holds_tests = any(one.is_relative_to(path) for one in (self.rootdir, *(self.files or ())))
        if Path(name).is_absolute() and path.is_dir() and not (holds_tests or word in self.test_paths):
            return word  # a folder of data, of which git may track only a part
        own = self.place(path, side)
        as_typed = self.place(self.folder, side) / name
        if own.exists() and as_typed.resolve() == own.resolve():
            return word
        if os.sep not in name and word not in self.test_paths and not os.path.lexists(as_typed):
            # A bare word may match a file by chance, as in --backend=metal, so it must not be changed.
            as_typed.parent.mkdir(parents=True, exist_ok=True)
            as_typed.symlink_to(path)
            return word
        return f"{flag}{equals}{own if own.exists() or word in self.test_paths else path}{colons}{rest}"


def invocation_of(
    config: pytest.Config, items: Sequence[pytest.Item], working_tree: Path, scratch: Path, device: str
) -> Invocation:
    """Return the command that runs these tests of the current run again."""
    options, started = get_options(config), config.invocation_params
    # Both sides measure alike, whatever each one's ini file says.
    settings = {
        "tf32": {True: "on", False: "off", None: ""}[options.tf32],
        "isolate": options.isolate,
        "estimate": options.estimate or "",
        "operators": any(item.nodeid.startswith(f"{SUITE_ID}::test_operator") for item in items),
    }
    shared = [f"--override-ini=mlx_{name}={value}" for name, value in settings.items()]
    if config.getoption("cov_source", None):  # the sides would erase its data
        shared.append("--no-cov")
    return Invocation(
        working_tree=working_tree,
        rootdir=config.rootpath,
        folder=started.dir,
        arguments=(*shared, *map(str, started.args)),
        test_paths=config.getoption("file_or_dir"),
        environ=config.stash.get(INITIAL_ENVIRON, dict(os.environ)),
        scratch=scratch,
        options={
            "device": device,
            "profile": options.profile,
            "suite": "on" if any(map(is_built_in, items)) else "off",
        },
        files=tuple(dict.fromkeys(item.path for item in items if not is_built_in(item))),
        has_cache=hasattr(config, "cache"),
        folder_first=getattr(sys.modules["__main__"].__spec__, "parent", None) == "pytest",
        source_folders=options.against_source,
        helpers=options.against_helpers,
        randomly_seed=config.getoption("randomly_seed", 0),
    )


def find_base(options: Options, repository: Repository) -> Side:
    """Return the base, whose commit is not checked out yet."""
    try:
        commit = options.against and Repository.around(repository.root).merge_base(options.against)
    except GitError as error:
        raise pytest.UsageError(f"--mlx-against: {error}") from None
    python = _find_interpreter(options.against_python) if options.against_python else None
    for flag, paths in (("source", options.against_source), ("helpers", options.against_helpers)):
        for path in paths:
            if not (path.exists() and path.resolve().is_relative_to(repository.root)):
                raise pytest.UsageError(f"--mlx-against-{flag}: {repository.root} does not hold {path}")
            if flag == "source" and not path.is_dir():
                raise pytest.UsageError(f"--mlx-against-source: {path} is not a folder")
    return Side(f"the base ({commit[:10] if commit else python})", repository.root, commit, python)


def new_acceptances(history: Path, repository: Repository, base: Side) -> Iterator[Acceptance]:
    """Yield those that came with the change. Once one is merged, it excuses nothing more."""
    commit = base.commit or "HEAD"
    date = repository.answer("log", "-1", "--no-show-signature", "--format=%ct", commit, "--")
    for file in filter(Path.is_file, sorted(history.resolve().glob(f"{ACCEPTED}/[!.]*"))):
        with contextlib.suppress(BadFileError):  # the history names it in a warning
            acceptance = read_acceptance(file)
            is_ignored = repository.answer("check-ignore", str(file))
            if date and file.is_relative_to(repository.root) and not is_ignored:
                name = file.relative_to(repository.root)
                is_new = not repository.answer("rev-parse", "--verify", f"{commit}:{name}")
            else:  # no commit will ever hold it. Without git, the base is as old as its interpreter.
                base_time = float(date or os.lstat(str(base.python)).st_mtime)
                is_new = parse_time(acceptance.time).timestamp() >= base_time
            if is_new:
                yield acceptance


def requirements(file: Path) -> object:
    """Return the packages that a file asks for, in any form that can be compared."""
    if not (file.is_file() and any(map(file.match, ("*requirements*.txt", "*.lock", "pyproject.toml")))):
        return None
    text = file.read_text("utf-8-sig", "replace")
    with contextlib.suppress(ValueError):
        if file.name == "pyproject.toml":
            return tomllib.loads(text).get("project", {}).get("dependencies")
    return text


def _find_interpreter(given: Path) -> str:
    """Return an interpreter that can be a side, given it or its environment's folder."""
    python = given / "bin" / "python" if given.is_dir() else given
    if not python.exists():
        raise pytest.UsageError(f"--mlx-against-python: {python} does not exist")
    command = [str(python), "-P", "-c", _CHECK]
    try:
        done = subprocess.run(
            command, input="", capture_output=True, errors="replace", timeout=_CHECK_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise pytest.UsageError(f"--mlx-against-python: {python} does not run: {error}") from None
    if done.stdout.split()[-1:] != [PROTOCOL]:
        cause = done.stderr.strip().rpartition("\n")[2] or "it gave another answer"
        raise pytest.UsageError(
            f"--mlx-against-python: {python} needs MLX and the same pytest-mlx as {sys.executable}: "
            f"install them there ({cause})"
        )
    return str(python)


def _replace_paths(tree: Path, paths: Collection[Path], source: Path, files: Iterable[Path]) -> None:
    """Delete these paths in a checkout, and copy in those of the source's files that lie within them."""
    for path in sorted(paths):
        for folder in reversed(path.parents[:-1]):
            if (tree / folder).is_symlink() or (tree / folder).is_file():  # a link may lead out of the tree
                (tree / folder).unlink()
        if (tree / path).is_dir() and not (tree / path).is_symlink():
            shutil.rmtree(tree / path)
        else:
            (tree / path).unlink(missing_ok=True)
    for file in files:
        if is_within(file, paths) and os.path.lexists(source / file) and not os.path.lexists(tree / file):
            (tree / file).parent.mkdir(parents=True, exist_ok=True)
            if (source / file).is_dir() and not (source / file).is_symlink():  # a submodule
                shutil.copytree(source / file, tree / file, symlinks=True)
            else:
                shutil.copy(source / file, tree / file, follow_symlinks=False)


def is_within(file: Path, paths: Collection[Path]) -> bool:
    return any(one in paths for one in (file, *file.parents))


def _modules(tree: Path, source_folders: Collection[Path]) -> dict[str, str]:
    """Return the file, or a namespace package's folder, that each module name could stand for in a tree.

    Without source folders, any folder that is not a package may be one, and the shallowest wins.
    """
    files = set(_python_files(tree, source_folders or [Path()]))
    found = []
    for path in files | {folder for file in files for folder in file.parents[:-1]}:
        if path.name == "__init__.py":
            continue
        place = path / "__init__.py" if path / "__init__.py" in files else path
        for home in path.parents:
            parts = path.relative_to(home).with_suffix("").parts
            if not all(map(str.isidentifier, parts)):
                break
            is_source = home in source_folders if source_folders else home / "__init__.py" not in files
            if is_source and parts[0] not in sys.stdlib_module_names:
                found.append((place not in files, len(home.parts), str(place), ".".join(parts)))
    return {name: place for *_, place, name in sorted(found, reverse=True)}


def _python_files(tree: Path, folders: Iterable[Path]) -> Iterator[Path]:
    for top in folders:
        for folder, inner, names in os.walk(tree / top):
            inner[:] = [name for name in inner if name[0] != "." and name not in _NOT_SOURCE]
            if "pyvenv.cfg" in names or "conda-meta" in inner:
                inner.clear()
            yield from (Path(folder, name).relative_to(tree) for name in names if name.endswith(".py"))
