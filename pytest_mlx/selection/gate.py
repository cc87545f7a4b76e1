"""Skipping the tests whose markers the machine does not meet.

Markers are evaluated in one pass after collection, so a run in which all hold pays nothing for each test.
"""

import sys
from collections.abc import Container, Iterable

import pytest

from pytest_mlx.compat.items import skip_at_test
from pytest_mlx.machine.current import chip_table, machine, stopping_on_usage_error
from pytest_mlx.options import get_options
from pytest_mlx.selection.outcomes import SHORTFALL, hardware_reason

_ERROR = pytest.StashKey[ValueError | pytest.UsageError]()
_CONDITIONAL = ("mlx_skipif", "mlx_xfail")


def evaluate(config: pytest.Config, items: Iterable[pytest.Item], marker_names: Container[str]) -> bool:
    """Note on each marked test how it fares. Returns whether any must be kept from running."""
    known: dict[str, str | None] = {}

    def reason_for(mark: pytest.Mark, device: str | None) -> str | None:
        key = (
            f"{mark.name}{mark.args}{mark.kwargs}{device}"  # as text, since True == 1 and a list has no hash
        )
        if key not in known:
            known[key] = _reason(config, mark, device)
        return known[key]

    faulty = False
    for item in items:
        if not (marks := [mark for mark in item.iter_markers() if mark.name in marker_names]):
            continue
        try:
            found = [(mark, reason) for mark in marks if (reason := reason_for(mark, _own_device(item)))]
        except (ValueError, pytest.UsageError) as error:
            item.stash[_ERROR], faulty = error, True
            continue
        skips = []
        for mark, reason in found:
            if mark.name == "mlx_xfail":
                from pytest_mlx.selection.conditions import as_xfail

                item.add_marker(as_xfail(mark, reason))
            else:
                skips.append(reason)
        item.stash[SHORTFALL] = "; ".join(dict.fromkeys(skips))
    return faulty or any(known.values())


def _reason(config: pytest.Config, mark: pytest.Mark, device: str | None) -> str | None:
    """Why the marker skips a test or expects it to fail; None if it does neither."""
    hardware, chips = machine(config), chip_table(config)
    # Late, since only a test with a hardware marker needs them.
    from pytest_mlx.selection.conditions import reason_if_matched
    from pytest_mlx.selection.requirements import shortfall

    check = reason_if_matched if mark.name in _CONDITIONAL else shortfall
    try:
        return check(mark, hardware, chips, device or _run_device(config))
    except ValueError as error:
        raise ValueError(f"{mark.name}: {error}") from None


def _own_device(item: pytest.Item) -> str | None:
    """The device of this case of a test that uses mlx_device."""
    device = item.callspec.params.get("mlx_device") if hasattr(item, "callspec") else None
    return device if isinstance(device, str) and device in ("gpu", "cpu") else None


def _run_device(config: pytest.Config) -> str:
    hardware = machine(config)
    if hardware.has_gpu and not hardware.simulated and "mlx.core" in sys.modules:
        from pytest_mlx.measure.device import default_device_name

        return default_device_name()  # a conftest.py may have set it
    return get_options(config).device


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
            skip_at_test(hardware_reason(item.config, reason))
