"""pytest's search for the rootdir and the ini file."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def find_setup(
    folder: Path, paths: list[str], inifile: str | None = None, rootdir: str | None = None
) -> tuple[Path, Path | None, Mapping[str, object]] | None:
    """Return the rootdir, ini file and settings that pytest would find; None if its function has changed."""
    arguments: dict[str, Any] = {"inifile": inifile, "rootdir_cmd_arg": rootdir, "args": paths}
    try:
        from _pytest.config.findpaths import determine_setup

        if "override_ini" in inspect.signature(determine_setup).parameters:  # since pytest 9.0
            arguments["override_ini"] = None
        found_rootdir, found_inifile, settings = determine_setup(invocation_dir=folder, **arguments)[:3]
    except (ImportError, TypeError):
        return None
    # pytest 9 wraps each value.
    return found_rootdir, found_inifile, {name: getattr(one, "value", one) for name, one in settings.items()}
