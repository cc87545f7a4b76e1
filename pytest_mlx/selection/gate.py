"""Skipping the tests whose markers the machine does not meet.

Markers are evaluated in one pass after collection, so a run in which all hold pays nothing for each test.
"""

from collections.abc import Container, Iterable

import pytest

from pytest_mlx.machine.current import chip_table, machine, stopping_on_usage_error
from pytest_mlx.selection.outcomes import SHORTFALL, hardware_reason

_ERROR = pytest.StashKey[ValueError | pytest.UsageError]()


def evaluate(config: pytest.Config, items: Iterable[pytest.Item], marker_names: Container[str]) -> bool:
    """Note on each marked test how it fares. Returns whether any must be kept from running."""
    known: dict[str, str | None] = {}

    def shortfall_of(mark: pytest.Mark) -> str | None:
        key = f"{mark.name}{mark.args}{mark.kwargs}"  # as text, since True == 1 and a list has no hash
        if key not in known:
            hardware, chips = machine(config), chip_table(config)
            from pytest_mlx.selection.requirements import shortfall

            try:
                known[key] = shortfall(mark, hardware, chips)
            except ValueError as error:
                raise ValueError(f"{mark.name}: {error}") from None
        return known[key]

    faulty = False
    for item in items:
        try:
            found = [shortfall_of(mark) for mark in item.iter_markers() if mark.name in marker_names]
        except (ValueError, pytest.UsageError) as error:
            item.stash[_ERROR], faulty = error, True
        else:
            if found:
                item.stash[SHORTFALL] = "; ".join(dict.fromkeys(filter(None, found))) if any(found) else ""
    return faulty or any(known.values())


class Gate:
    # Ahead of skip and xfail, so that neither can hide a malformed marker.
    @pytest.hookimpl(specname="pytest_runtest_setup", tryfirst=True)
    def pytest_runtest_setup_errors(self, item: pytest.Item) -> None:
        error = item.stash.get(_ERROR, None)
        if isinstance(error, pytest.UsageError):
            with stopping_on_usage_error(item.session):
                raise error
        if error:
            path, line, _ = item.location
            pytest.fail(f"{path}: {error}" if line is None else f"{path}:{line + 1}: {error}", pytrace=False)

    # After skip and skipif, whose reasons come first, and before any fixture.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if reason := item.stash.get(SHORTFALL, ""):
            raise pytest.skip.Exception(hardware_reason(item.config, reason), _use_item_location=True)
