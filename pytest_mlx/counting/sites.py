"""From a Python frame to the source line that is responsible for it."""

import functools
import linecache
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import mlx.core as mx

from pytest_mlx.counting.work import Site
from pytest_mlx.measure.workload import Workload

_SOURCE_CHARACTERS = 100
_MLX, _PLUGIN = Path(mx.__file__).resolve().parent, Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_INSTALLED = frozenset({"site-packages", "dist-packages"})


def stack_at(frame: FrameType | None) -> tuple[Site, ...]:
    """Return the call's lines outside MLX, this plugin and the standard library, the nearest first.

    A function that has none, such as a layer of mlx.nn, gets the line that measures it.
    """
    sites, is_inside = list[Site](), True
    while frame and (is_inside or not sites):
        code = frame.f_code
        if not is_passed_over(code.co_filename):
            sites.append(site_at(code.co_filename, frame.f_lineno, code.co_qualname))
        elif code is Workload.invoke.__code__:
            is_inside = False
        frame = frame.f_back
    return tuple(sites) or (Site("<unknown>", 0, "", ""),)


@functools.lru_cache(maxsize=10_000)
def site_at(filename: str, line: int, qualified_name: str) -> Site:
    source = linecache.getline(filename, line).strip()[:_SOURCE_CHARACTERS]
    # A comprehension has a frame of its own in some Python versions only.
    names = [name for name in qualified_name.split(".") if not name.endswith(("<locals>", "comp>", "expr>"))]
    return Site(relative_path(filename), line, ".".join(names) or "<module>", source)


@functools.cache
def is_passed_over(filename: str) -> bool:
    """Return whether work in this file is its caller's."""
    if filename.startswith("<"):
        return filename.startswith("<frozen")
    path = Path(filename).resolve()
    if path.is_relative_to(_STANDARD_LIBRARY) and _INSTALLED.isdisjoint(path.parts):
        return True
    return path.is_relative_to(_MLX) or is_ours(filename)


@functools.cache
def is_ours(filename: str) -> bool:
    return Path(filename).resolve().is_relative_to(_PLUGIN)


@functools.cache
def relative_path(filename: str) -> str:
    """Return a path that is the same in every checkout and installation, like "mlx_lm/models/llama.py"."""
    path = Path(filename).resolve()
    if not path.is_file():
        return path.name
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    # A folder without __init__.py may still be a package, or part of one.
    imported_from = {Path(entry).resolve() for entry in sys.path if entry}
    for folder in (root, *root.parents):
        if folder in imported_from:
            return path.relative_to(folder).as_posix()
        if not folder.name.isidentifier() or (folder / ".git").exists():
            break
    return path.relative_to(root).as_posix()
