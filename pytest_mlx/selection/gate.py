"""Skipping the tests whose markers the machine does not meet. It is registered only if a test has one."""

from collections.abc import Container

import pytest

from pytest_mlx.machine import chip_table, machine, stopping_on_usage_error
from pytest_mlx.selection.outcomes import SHORTFALL, hardware_reason


class Gate:
    def __init__(self, marker_names: Container[str]) -> None:
        self._marker_names = marker_names
        self._shortfalls: dict[str, str | None] = {}

    # Ahead of skip and xfail, so that neither can hide a malformed marker.
    @pytest.hookimpl(specname="pytest_runtest_setup", tryfirst=True)
    def pytest_runtest_setup_evaluate(self, item: pytest.Item) -> None:
        found = [
            self._shortfall(item, mark) for mark in item.iter_markers() if mark.name in self._marker_names
        ]
        if found:
            item.stash[SHORTFALL] = "; ".join(dict.fromkeys(filter(None, found)))

    # After skip and skipif, whose reasons come first, and before any fixture.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if reason := item.stash.get(SHORTFALL, ""):
            raise pytest.skip.Exception(hardware_reason(item.config, reason), _use_item_location=True)

    def _shortfall(self, item: pytest.Item, mark: pytest.Mark) -> str | None:
        key = f"{mark.name}{mark.args}{mark.kwargs}"  # as text, since True == 1 and a list has no hash
        if key not in self._shortfalls:
            with stopping_on_usage_error(item.session):
                hardware, chips = machine(item.config), chip_table(item.config)
            from pytest_mlx.selection.requirements import shortfall

            try:
                self._shortfalls[key] = shortfall(mark, hardware, chips)
            except ValueError as error:
                path, line, _ = item.location
                place = path if line is None else f"{path}:{line + 1}"
                raise pytest.fail.Exception(f"{place}: {mark.name}: {error}", pytrace=False) from None
        return self._shortfalls[key]
