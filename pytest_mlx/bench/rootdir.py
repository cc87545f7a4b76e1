"""Noticing that pytest took a flag's path for a test path, and chose its rootdir by it."""

import inspect
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest
from _pytest.config.findpaths import determine_setup

_PATH_FLAGS = ("--mlx-history", "--mlx-json", "--mlx-markdown", "--mlx-html", "--mlx-simulate")


def check_rootdir(config: pytest.Config) -> None:
    """pytest picks its rootdir and ini file before it knows our flags, and test ids follow from them."""
    words = [str(word) for word in config.invocation_params.args]
    spaced = [(flag, value) for flag, value in itertools.pairwise(words) if flag in _PATH_FLAGS]
    if not spaced or hasattr(config, "workerinput"):
        return
    given = (config.getoption(name) for name in ("file_or_dir", "inifilename", "rootdir"))
    rootdir, inifile, _ = find_setup(config.invocation_params.dir, *given)
    if (rootdir, inifile) != (config.rootpath, config.inipath):
        moved = (
            f"moved its rootdir from {rootdir} to {config.rootpath}, which changes every test id"
            if rootdir != config.rootpath
            else f"did not read {inifile}"
        )
        fixed = " ".join(f"{flag}={value}" for flag, value in spaced)
        raise pytest.UsageError(f"pytest took a flag's path for a test path and {moved}. Write {fixed}")


def find_setup(
    folder: Path, paths: list[str], inifile: str | None = None, rootdir: str | None = None
) -> tuple[Path, Path | None, Mapping[str, object]]:
    """The rootdir, ini file and settings that pytest finds. Its function is private, and changed in 9.0."""
    arguments: dict[str, Any] = {"inifile": inifile, "rootdir_cmd_arg": rootdir, "args": paths}
    if "override_ini" in inspect.signature(determine_setup).parameters:
        arguments["override_ini"] = None
    return determine_setup(invocation_dir=folder, **arguments)[:3]
