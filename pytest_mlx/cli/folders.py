"""Finding the rootdir, the settings and the history that pytest would use from here."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_mlx.options import DEFAULT_HISTORY, SUITE_ID
from pytest_mlx.results.records import EVERYTHING


def default_history() -> Path:
    """The project's mlx_history, or else .mlx-bench in its rootdir."""
    rootdir, inifile, settings = project_setup()
    named = str(settings.get("mlx_history") or "").strip()
    folder = inifile.parent / Path(named).expanduser() if named and inifile else rootdir / DEFAULT_HISTORY
    # Warnings name its files, and end up in reports that people share.
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def from_rootdir(test_id: str) -> str:
    """pytest prints ids from the current folder, and stores them from its rootdir."""
    file, separator, rest = test_id.partition("::")
    if Path(file).name == SUITE_ID:
        file = SUITE_ID
    elif file and os.path.exists(file):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        rootdir = project_setup()[0]
        file = (
            EVERYTHING
            if rootdir.resolve().is_relative_to(Path(file).resolve())
            else os.path.relpath(file, rootdir)
        )
    return file + separator + rest


def project_setup(tests: Sequence[str] = ()) -> tuple[Path, Path | None, Mapping[str, object]]:
    """The rootdir, the ini file and its settings, found without running any conftest.py."""
    import pytest

    from pytest_mlx.compat.rootdir import find_setup

    try:
        found = find_setup(Path.cwd(), list(tests))
    except (pytest.UsageError, pytest.fail.Exception) as error:
        raise ValueError(str(error)) from None
    if found is None:
        print("pytest-mlx: warning: the project's settings cannot be read with this pytest", file=sys.stderr)
    return found or (Path.cwd(), None, {})
