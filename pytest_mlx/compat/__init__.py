"""Every private call into pytest and, in a module of its own, pytest-benchmark.

One that breaks costs only its feature.
"""

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import pytest


def reparse_id(item: Any) -> None:
    """From 9.2, pytest holds an id in parts, and --lf compares them with those that it parses from text."""
    with contextlib.suppress(AttributeError):
        item._id = item._id.parse(item.nodeid)


def skip_at_test(reason: str) -> NoReturn:
    """Skip, with the test's own line as the place of the skip."""
    __tracebackhide__ = True
    skipped = pytest.skip.Exception(reason)
    skipped._use_item_location = True
    raise skipped from None


def add_fixtures(item: Any, *names: str) -> None:
    """As if the test had named them. The cases of a parametrized test share one list, so it is copied."""
    if hasattr(item, "fixturenames"):
        item.fixturenames = list(dict.fromkeys([*item.fixturenames, *names]))


def is_ours_to_parametrize(metafunc: pytest.Metafunc, name: str) -> bool:
    """Return whether a fixture has no values yet, and is ours or a project's that builds on ours."""
    if any(name in call.params for call in getattr(metafunc, "_calls", ())):
        return False
    if not hasattr(metafunc, "_arg2fixturedefs"):
        return True
    for definition in reversed(metafunc._arg2fixturedefs.get(name, ())):  # the nearest to the test first
        if definition.func.__module__.startswith("pytest_mlx."):
            return True
        if name not in definition.argnames:
            break
    return False


def add_suite_property(config: pytest.Config, name: str, text: str) -> None:
    """Add it to JUnit's report, if there is one."""
    # The record_testsuite_property fixture does nothing under xdist, nor when every test is skipped.
    with contextlib.suppress(ImportError, AttributeError, KeyError):
        from _pytest.junitxml import xml_key

        config.stash[xml_key].add_global_property(name, text)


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
