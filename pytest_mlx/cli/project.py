"""The rootdir, settings and history that pytest would use from here, and the files that people name."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_mlx.compat import find_setup
from pytest_mlx.files import check_writable_file
from pytest_mlx.options import DEFAULT_HISTORY, SUITE_ID, Setting, ini_setting, read_setting
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.history import Warn
from pytest_mlx.results.records import EVERYTHING, Run


class Project:
    """It is found without running any conftest.py. Raises ValueError."""

    def __init__(self, tests: Sequence[str] = ()) -> None:
        try:
            found = find_setup(Path.cwd(), list(tests))
        except (pytest.UsageError, pytest.fail.Exception) as error:
            raise ValueError(str(error)) from None
        if found is None:
            warn("the project's settings cannot be read with this pytest")
        self.rootdir, self.inifile, self.ini = found or (Path.cwd(), None, {})

    def given(self, name: str, typed: str | None = None, flag: str = "") -> Setting | None:
        """Return what was typed after `flag`, or else the ini option."""
        if typed is not None:
            return Setting(typed, flag, Path.cwd())
        return ini_setting(
            name, self.ini.get(f"mlx_{name}"), self.inifile.parent if self.inifile else self.rootdir
        )

    def setting(self, name: str, typed: str | None = None, flag: str = "") -> Any:
        return read_setting(name, self.given(name, typed, flag))


def default_history() -> Path:
    project = Project()
    folder: Path = project.setting("history") or project.rootdir / DEFAULT_HISTORY
    # Warnings name its files, and end up in reports that people share.
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def from_rootdir(test_id: str) -> str:
    """pytest prints ids from the current folder, and stores them from its rootdir."""
    file, separator, rest = test_id.partition("::")
    if Path(file).name == SUITE_ID:
        file = SUITE_ID
    elif file and os.path.exists(file):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        rootdir = Project().rootdir
        file = (
            EVERYTHING
            if rootdir.resolve().is_relative_to(Path(file).resolve())
            else os.path.relpath(file, rootdir)
        )
    return file + separator + rest


def typed_path(text: str) -> Path:
    """The shell leaves the ~ in --html=~/report.html alone."""
    return Path.home() / text[2:] if text.startswith("~/") else Path(text)


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        type=typed_path,
        metavar="SOURCE",
        help="Result files and history folders (default: the project's history).",
    )


def read_sources(
    sources: Sequence[Path], load: Callable[[Sequence[Path], Warn], list[Run]]
) -> tuple[list[Run], list[str]]:
    """The runs, and the warnings about files that were left out, which are printed too."""
    warnings: list[str] = []
    runs = load(sources, warnings.append)
    for warning in warnings:
        warn(warning)
    if not runs:
        raise ValueError(
            f"no runs in {', '.join(map(str, sources))}; pytest --mlx-bench --mlx-save stores one"
        )
    return runs, warnings


def check_output(path: Path, sources: Sequence[Path]) -> None:
    inside = any(path.resolve().is_relative_to(source.resolve()) for source in sources if source.is_dir())
    named = any(path.resolve() == source.resolve() for source in sources)
    if path.is_file() and (named or (inside and path.suffix.lower() == ".json")):
        raise ValueError(f"{path}: is one of the sources, and would be overwritten")
    try:
        check_writable_file(path)
    except OSError as error:
        raise ValueError(f"{path}: cannot be written ({error.strerror})") from None


def warn(message: str) -> None:
    print(f"pytest-mlx: warning: {one_line(message)}", file=sys.stderr)
