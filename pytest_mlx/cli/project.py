"""The rootdir, settings and history that pytest would use from here."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_mlx.compat import find_setup
from pytest_mlx.options import DEFAULT_HISTORY, Setting, ini_setting, read_setting
from pytest_mlx.report.formatting import one_line


class Project:
    """It is found without running any conftest.py."""

    def __init__(self, tests: Sequence[str] = ()) -> None:
        found = find_setup(Path.cwd(), list(tests))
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


def warn(message: str) -> None:
    print(f"pytest-mlx: warning: {one_line(message)}", file=sys.stderr)
