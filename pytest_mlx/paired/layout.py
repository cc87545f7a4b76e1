"""Which files of a tree are the benchmarks' own, and by which names its modules can be imported."""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_TEST_FOLDERS = ("test", "tests")
_BENCHMARK_FOLDERS = (*_TEST_FOLDERS, "bench", "benches", "benchmark", "benchmarks", "perf")
_SETTINGS = (
    *("conftest.py", "pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)
_NOT_SOURCE = {"build", "dist", "node_modules", "site-packages", "dist-packages"}


def benchmark_paths(files: Iterable[Path], rootdir: Path) -> set[Path]:
    """Return the files and folders that belong to these test files. All paths are from the tree's root."""
    paths = set(files)
    for file in list(paths):
        paths.update(folder / name for folder in file.parents for name in _SETTINGS)
        folders = [folder for folder in file.parents if folder.is_relative_to(rootdir)]
        paths.update(folder / name for folder in folders for name in _TEST_FOLDERS)
        paths.update([folder for folder in folders[:-1] if folder.name.lower() in _BENCHMARK_FOLDERS][:1])
    return paths


def replace_paths(tree: Path, paths: Collection[Path], source: Path, files: Iterable[Path]) -> None:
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


def modules(tree: Path, source_folders: Collection[Path]) -> dict[str, str]:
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
