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
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

_HARNESS = ("pytest_mlx", "vllm_mlx")
_SETUP_NAME = re.compile(r"""\bname\s*=\s*["']?([\w.-]+)""")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_NOT_SOURCE = {"build", "dist", "node_modules", *_INSTALL_FOLDERS}
_ADVICE = "install each side in an environment of its own, and name the base's with --mlx-against-python"


class OwnImports:
    """An import finder that takes the project's modules from `tree`, wherever Python would find them."""

    def __init__(
        self,
        tree: str,
        working_tree: str,
        projects: Sequence[str],
        other_tree: str,
        modified: Sequence[str],
        own_environment: bool,
    ) -> None:
        """`projects` are folders of the working tree that may hold a build file, the rootdir first."""
        self._tree, self._working_tree, self._other_tree = Path(tree), Path(working_tree), Path(other_tree)
        self._modified = [(self._as_imported(Path(name)), name) for name in modified if name.endswith(".py")]
        prefixes = (Path(os.path.realpath(prefix)) for prefix in (sys.prefix, sys.base_prefix))
        # An environment, or the checkouts themselves, may lie inside the working tree.
        self._foreign = [
            folder
            for folder in (self._tree, self._other_tree, *prefixes)
            if not self._working_tree.is_relative_to(folder)
        ]
        # Compiled code was built from the working tree, unless the side has an environment of its own.
        self._may_use_builds = own_environment or tree == working_tree
        # Both sides are measured by the same pytest-mlx, unless that is the project.
        self._shared = () if Path(projects[0], _HARNESS[0]).is_dir() else _HARNESS
        self._copies = dict(self._installed_copies([Path(folder) for folder in projects]))
        self._origins: dict[str, list[str]] = {}  # where Python had found each package that was redirected
        self._checked: set[str] = set()
        self._refusal: str | None = None
        self._stale: Path | None = None

    def install(self) -> None:
        sys.path[:] = map(self._own_entry, sys.path)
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
            if own_folders := [str(own) for folder in folders if (own := self._own(Path(folder)))]:
                found.submodule_search_locations = own_folders + folders
            return found
        origin = Path(str(found.origin))
        if (own := self._own(origin)) is None:
            return found
        if origin.name.endswith(tuple(EXTENSION_SUFFIXES)):
            return self._compiled(found)
        self._origins[name] = folders
        if own.is_file():
            return importlib.util.spec_from_file_location(name, own)
        # The side may keep it elsewhere, or as a package in place of a module.
        homes = path or [str(self._tree / "src"), str(self._tree)]
        if elsewhere := PathFinder.find_spec(name, [home for home in homes if not self._own(Path(home))]):
            return elsewhere
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def problem(self) -> str | None:
        """Return why the code that has been imported so far is not this side's own, if it is not."""
        for name, file in self._newly_loaded():
            if self._own(file) or self._is_another_version(name, file):
                self._refusal = (
                    f"it imported {name} from {file}, which is not its own code. "
                    f"Install the project from this checkout; or {_ADVICE}"
                )
        return self._refusal

    def stale(self) -> Path | None:
        """In a process without this finder, return an installed file that it runs in place of a newer one."""
        for _, file in self._newly_loaded():
            own = self._own(file)
            if own and own.suffix == ".py" and own.is_file() and own.read_bytes() != file.read_bytes():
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
                yield name, Path(file)

    def _own(self, path: Path) -> Path | None:
        """Return this side's version of a path in the working tree or in an installed copy of the project."""
        path = Path(os.path.realpath(path))
        if path in self._copies:
            return self._copies[path]
        if self._tree == self._working_tree or not path.is_relative_to(self._working_tree):
            return None
        inner = path.relative_to(self._working_tree)
        if _INSTALL_FOLDERS & set(inner.parts) or any(map(path.is_relative_to, self._foreign)):
            return None
        return self._tree / inner

    def _own_entry(self, entry: str) -> str:
        holds_harness = any(Path(entry, name).is_dir() for name in self._shared)
        return entry if holds_harness else str(self._own(Path(entry)) or entry)

    def _generated(self, name: str) -> ModuleSpec | None:
        """Find what a build adds to a package, and so is in no commit: compiled code and a version file."""
        package, _, last = name.rpartition(".")
        found = PathFinder.find_spec(name, self._origins.get(package) or self._unbuilt_origins(package))
        if found and str(found.origin).endswith(tuple(EXTENSION_SUFFIXES)):
            return self._compiled(found)
        if found and last.strip("_") == "version":
            self._checked.add(name)
            return found
        return None

    def _unbuilt_origins(self, package: str) -> list[str]:
        """Return where the builds are of a package that Python found in this side's tree by itself."""
        folders = map(Path, getattr(sys.modules.get(package), "__path__", ()) if package else sys.path)
        own = [folder for folder in folders if folder.is_relative_to(self._tree)]
        installed = [copy for copy, source in self._copies.items() if source in own]
        in_place = [self._working_tree / folder.relative_to(self._tree) for folder in own]
        return list(map(str, installed + in_place))

    def _compiled(self, found: ModuleSpec) -> ModuleSpec:
        origin = Path(os.path.realpath(str(found.origin)))
        if self._may_use_builds and (origin in self._copies or not self._own(origin)):
            self._checked.add(found.name)
            return found
        # Kept, because the project may catch the error and fall back on slower code.
        self._refusal = f"it needs the compiled module {found.name}, which was not built for it; {_ADVICE}"
        raise ImportError(self._refusal, name=found.name)

    def _is_another_version(self, module: str, file: Path) -> bool:
        """Recognise a modified file's namesake elsewhere: an unrecorded copy, or a third checkout."""
        for ending, name in self._modified:
            if file.parts[-len(ending) :] != ending or not file.is_file():
                continue
            if Path(os.path.realpath(file)).is_relative_to(self._tree):
                continue
            own, other = ((tree / name).read_bytes() for tree in (self._tree, self._other_tree))
            same_name = module == ".".join(ending).removesuffix(".py").removesuffix(".__init__")
            # A script may share its name with a library's module by chance. A package does not.
            library = module in sys.stdlib_module_names or _INSTALL_FOLDERS & set(file.parts)
            suspect = file.read_bytes() == other or (same_name and (len(ending) > 1 or not library))
            if suspect and file.read_bytes() != own:
                return True
        return False

    def _as_imported(self, file: Path) -> tuple[str, ...]:
        """Return the end of a source file's path, from its top package on."""
        packages = sum((self._tree / folder / "__init__.py").exists() for folder in file.parents[:-1])
        return file.parts[-1 - packages :]

    def _installed_copies(self, projects: list[Path]) -> Iterator[tuple[Path, Path]]:
        """Yield each installed file and folder of the project, with its place in this side's tree."""
        for distribution in importlib.metadata.distributions():
            url = urlsplit(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
            source = Path(os.path.realpath(unquote(url.path)))
            if url.scheme == "file" and source.is_dir() and source.is_relative_to(self._working_tree):
                yield from self._places(distribution, source)
        for folder in projects:
            for name in _declared_names(folder):
                for distribution in importlib.metadata.distributions(name=name):
                    yield from self._places(distribution, folder)

    def _places(
        self, distribution: importlib.metadata.Distribution, project: Path
    ) -> Iterator[tuple[Path, Path]]:
        site = Path(os.path.realpath(str(distribution.locate_file(""))))
        if site.is_relative_to(self._working_tree) and not distribution.read_text("RECORD"):
            return  # an egg-info folder among the sources
        files = [Path(file) for file in distribution.files or () if file.suffix in (".py", ".so")]
        folders = [self._tree / project.relative_to(self._working_tree), self._tree]
        for top in {file.parts[0] for file in files} - {"..", *self._shared}:
            members = [file for file in files if file.parts[0] == top]
            # A package that only the working tree has must be missing here too.
            home = _home(members, folders) or (_home(members, [project]) and folders[0])
            for file in members:
                if home:
                    yield from ((site / part, home / part) for part in (file, *file.parents[:-1]))
                elif file.suffix == ".so":
                    yield site / file, folders[0] / file


def _home(files: list[Path], folders: list[Path]) -> Path | None:
    """Return the folder, at most two levels down, that has the most of these files of one package."""
    top = files[0].parts[0]
    homes = [
        found.parent
        for folder in folders
        for depth in ("", "*/", "*/*/")
        for found in sorted(folder.glob(depth + top))
        if not any(part in _NOT_SOURCE or part[0] == "." for part in found.relative_to(folder).parts[:-1])
        and not (found.parent / "__init__.py").exists()
    ]
    counts = {home: sum((home / file).is_file() for file in files) for home in homes}
    return max((home for home in counts if counts[home]), key=counts.__getitem__, default=None)


def _declared_names(folder: Path) -> Iterator[str]:
    """Yield the names under which a folder's build files would install it."""
    for file in filter(Path.is_file, (folder / "setup.cfg", folder / "setup.py")):
        yield from _SETUP_NAME.findall(file.read_text("utf-8", "replace"))
    with contextlib.suppress(OSError, ValueError):  # pytest reports a damaged file
        settings = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
        tables = settings.get("project", {}), settings.get("tool", {}).get("poetry", {})
        yield from (table["name"] for table in tables if table.get("name"))


def main(job_file: str, channel: str) -> None:
    job = json.loads(Path(job_file).read_text(encoding="utf-8"))
    sys.path.insert(0 if job["folder_first"] else len(sys.path), str(Path.cwd()))
    imports = OwnImports(**job["imports"])
    imports.install()
    from pytest_mlx.paired.worker import serve

    serve(job, int(channel), imports.problem)


if __name__ == "__main__":
    main(*sys.argv[1:])
