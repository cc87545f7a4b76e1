"""Finding the rootdir and the history that pytest would use from here."""

import os
from collections.abc import Mapping
from pathlib import Path

from pytest_mlx.options import DEFAULT_HISTORY, SUITE_ID


def default_history() -> Path:
    """The project's mlx_history, or else .mlx-bench in its rootdir."""
    rootdir, inifile, settings = _setup()
    named = settings.get("mlx_history")
    named = str(getattr(named, "value", named) or "").strip()  # pytest 9 wraps each value
    return inifile.parent / Path(named).expanduser() if named and inifile else rootdir / DEFAULT_HISTORY


def from_rootdir(test_id: str) -> str:
    """pytest prints ids from the current folder, and stores them from its rootdir."""
    file, separator, rest = test_id.partition("::")
    if Path(file).name == SUITE_ID:
        file = SUITE_ID
    elif file and os.path.exists(file):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        file = os.path.relpath(file, _setup()[0])
    return file + separator + rest


def _setup() -> tuple[Path, Path | None, Mapping[str, object]]:
    import pytest

    from pytest_mlx.running.rootdir import find_setup

    try:
        return find_setup(Path.cwd(), [])
    except pytest.UsageError as error:
        raise ValueError(str(error)) from None
