"""Noticing that pytest took a flag's path for a test path, and chose its rootdir by it."""

import itertools

import pytest

from pytest_mlx.compat.rootdir import find_setup

_PATH_FLAGS = ("--mlx-history", "--mlx-json", "--mlx-markdown", "--mlx-html", "--mlx-simulate")


def check_rootdir(config: pytest.Config) -> None:
    """pytest picks its rootdir and ini file before it knows our flags, and test ids follow from them."""
    words = [str(word) for word in config.invocation_params.args]
    spaced = [(flag, value) for flag, value in itertools.pairwise(words) if flag in _PATH_FLAGS]
    if not spaced or hasattr(config, "workerinput"):
        return
    given = (config.getoption(name) for name in ("file_or_dir", "inifilename", "rootdir"))
    if (found := find_setup(config.invocation_params.dir, *given)) is None:
        return
    rootdir, inifile, _ = found
    if (rootdir, inifile) != (config.rootpath, config.inipath):
        moved = (
            f"moved its rootdir from {rootdir} to {config.rootpath}, which changes every test id"
            if rootdir != config.rootpath
            else f"did not read {inifile}"
        )
        fixed = " ".join(f"{flag}={value}" for flag, value in spaced)
        raise pytest.UsageError(f"pytest took a flag's path for a test path and {moved}. Write {fixed}")
