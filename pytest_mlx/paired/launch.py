"""Start one side's pytest so that it imports that side's code, and tell where its modules came from.

This file is run as a script, possibly by another interpreter. It uses only the standard library, because it
has to be in place before the first import of anything that the project could supply.
"""

import contextlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

_HARNESS = ("pytest_mlx", "vllm_mlx")
_SETUP_NAME = re.compile(r"""\bname\s*=\s*["']?([\w.-]+)""")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_ADVICE = "install each side in an environment of its own, and name the base's with --mlx-against-python"


class OwnImports:
    """An import finder that takes the project's modules from `tree`, wherever Python would find them."""

    def __init__(
        self,
        tree: str,
        working_tree: str,
        projects: Sequence[str],
        modules: Mapping[str, str],
        declared: bool,
        own_environment: bool,
    ) -> None:
        """`projects` are folders that may hold a build file, the rootdir first.

        `modules` has each name's possible place in the tree; a certain one if the user has `declared` it.
        """
        self._tree, self._working_tree = Path(tree), Path(working_tree)
        self._modules, self._declared = modules, declared
        # An environment, or the checkout itself, may lie inside the working tree.
        others = (self._tree, *map(_real, (sys.prefix, sys.base_prefix)))
        self._foreign = [folder for folder in others if not self._working_tree.is_relative_to(folder)]
        # Compiled code was built from the working tree, unless the side has an environment of its own.
        self._may_use_builds = own_environment or tree == working_tree
        # Both sides are measured by the same pytest-mlx, unless that is the project.
        self._shared = () if Path(projects[0], _HARNESS[0]).is_dir() else _HARNESS
        self._installed = set(_installed_files(self._working_tree, projects))
        self._origins: dict[str, list[str]] = {}  # where Python had found each package that was redirected
        self._checked: set[str] = set()
        self._refusal: str | None = None
        self._stale: Path | None = None

    def install(self) -> None:
        # A folder that only the working tree has may hold a build's links to the sources.
        sys.path[:] = [own if Path(own := self._own_entry(entry)).exists() else entry for entry in sys.path]
        if inherited := os.environ.get("PYTHONPATH"):
            os.environ["PYTHONPATH"] = os.pathsep.join(map(self._own_entry, inherited.split(os.pathsep)))
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in self._shared:
            return None
        later = [one for one in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(one, "find_spec")]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if found is None:
            return self._generated(name)
        folders = list(found.submodule_search_locations or ())
        if not found.has_location:
            # Other distributions may share a namespace package, so its installed folders stay.
            if own_folders := [str(own) for folder in folders if (own := self._own(folder, name))]:
                found.submodule_search_locations = own_folders + folders
            return found
        origin = str(found.origin)
        if origin.endswith(tuple(EXTENSION_SUFFIXES)):
            return self._compiled(found)
        if (own := self._own(origin, name)) is None:
            return found
        self._origins[name] = folders
        # The side may keep it elsewhere, or as a package in place of a module.
        for file in filter(Path.is_file, (own, self._tree / self._modules.get(name, ""))):
            return importlib.util.spec_from_file_location(name, file)
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def problem(self) -> str | None:
        """Return why the code that has been imported so far is not this side's own, if it is not."""
        for name, file in self._newly_loaded():
            if self._own(file, name) or self._is_another_copy(name, file):
                self._refusal = (
                    f"it imported {name} from {file}, which is not its own code. Install the project from "
                    f"this checkout; or name its source folders with --mlx-against-source; or {_ADVICE}"
                )
        return self._refusal

    def stale(self) -> Path | None:
        """In a process without this finder, return an installed file that it runs in place of a newer one."""
        for name, file in self._newly_loaded():
            if (own := self._own(file, name)) and own.suffix == ".py" and _text(own) != _text(file):
                self._stale = file
        return self._stale

    def _newly_loaded(self) -> Iterator[tuple[str, Path]]:
        for name, module in list(sys.modules.items()):
            # multiprocessing gives the main module a second name.
            if name in self._checked or name.partition(".")[0] in (*self._shared, "__main__", "__mp_main__"):
                continue
            self._checked.add(name)
            # Plain attribute access would load a lazy module.
            if isinstance(file := inspect.getattr_static(module, "__file__", None), str):
                yield name, _real(file)

    def _own(self, path: str | Path, module: str = "") -> Path | None:
        """Return this side's version of a path in the working tree or in an installed copy of the project."""
        path = _real(path)
        if self._is_source(path, self._tree):
            return None
        if self._is_source(path, self._working_tree) and not any(map(path.is_relative_to, self._foreign)):
            return self._tree / path.relative_to(self._working_tree)
        if module in self._modules and (self._declared or path in self._installed):
            return self._tree / self._modules[module]
        return None

    @staticmethod
    def _is_source(path: Path, tree: Path) -> bool:
        return path.is_relative_to(tree) and not _INSTALL_FOLDERS & set(path.relative_to(tree).parts)

    def _own_entry(self, entry: str) -> str:
        holds_harness = any(Path(entry, name).is_dir() for name in self._shared)
        return entry if holds_harness else str(self._own(entry) or entry)

    def _generated(self, name: str) -> ModuleSpec | None:
        """Find what a build adds to a package, and so is in no commit: compiled code and a version file."""
        package, _, last = name.rpartition(".")
        folders = map(Path, getattr(sys.modules.get(package), "__path__", ()) if package else sys.path)
        own = [folder.relative_to(self._tree) for folder in folders if folder.is_relative_to(self._tree)]
        homes = [*self._origins.get(package, ()), *(self._working_tree / folder for folder in own)]
        if own and package:
            homes += [copy for copy in self._installed if str(copy).endswith(f"/{package.replace('.', '/')}")]
        found = PathFinder.find_spec(name, list(map(str, homes)))
        if found and str(found.origin).endswith(tuple(EXTENSION_SUFFIXES)):
            return self._compiled(found)
        if found and last.strip("_") == "version":
            self._checked.add(name)
            return found
        return None

    def _compiled(self, found: ModuleSpec) -> ModuleSpec:
        origin = _real(str(found.origin))
        if not self._own(origin) and (self._may_use_builds or origin not in self._installed):
            self._checked.add(found.name)
            return found
        # Kept, because the project may catch the error and fall back on slower code.
        self._refusal = f"it needs the compiled module {found.name}, which was not built for it; {_ADVICE}"
        raise ImportError(self._refusal, name=found.name)

    def _is_another_copy(self, module: str, file: Path) -> bool:
        """Recognise a module that the project has too: from a third checkout, or an unrecorded copy."""
        place = Path(self._modules.get(module, ""))
        if place.name != file.name or self._is_source(file, self._tree) or file == _real(self._tree / place):
            return False
        if not _INSTALL_FOLDERS & set(file.parts):
            return True
        # It may be a library of that name, which does no harm unless the sides' own files differ.
        if _text(self._tree / place) == _text(self._working_tree / place):
            return False
        return file.name != f"{module}.py" or module not in importlib.metadata.packages_distributions()


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _text(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _installed_files(working_tree: Path, projects: Sequence[str]) -> Iterator[Path]:
    """Yield the files and folders that an installer has recorded for the project."""
    names = [name for folder in projects for name in _declared_names(Path(folder))]
    own = [one for name in names for one in importlib.metadata.distributions(name=name)]
    for distribution in importlib.metadata.distributions():
        url = urlsplit(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        source = _real(unquote(url.path))
        if url.scheme == "file" and source.is_dir() and source.is_relative_to(working_tree):
            own.append(distribution)
    for distribution in own:
        site = _real(str(distribution.locate_file("")))
        for file in distribution.files or ():
            yield from (site / part for part in (file, *file.parents[:-1]))


def _declared_names(folder: Path) -> Iterator[str]:
    """Yield the names under which a folder's build files would install it."""
    for file in filter(Path.is_file, (folder / "setup.cfg", folder / "setup.py")):
        yield from _SETUP_NAME.findall(file.read_text("utf-8", "replace"))
    with contextlib.suppress(OSError, ValueError):  # pytest reports a damaged file
        settings = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
        tables = settings.get("project", {}), settings.get("tool", {}).get("poetry", {})
        yield from (table["name"] for table in tables if table.get("name"))


def main(channel: str) -> None:
    with Connection(int(channel)) as connection:
        folder_first, settings = connection.recv()
        sys.path.insert(0 if folder_first else len(sys.path), str(Path.cwd()))
        imports = OwnImports(**settings)
        imports.install()
        from pytest_mlx.paired.worker import serve

        serve(connection, imports.problem)


if __name__ == "__main__":
    main(*sys.argv[1:])
