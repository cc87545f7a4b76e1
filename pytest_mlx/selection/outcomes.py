"""What became of the tests that have requirements: the log for the result file, and --mlx-fail-on=skip."""

from collections.abc import Generator

import pytest

SHORTFALL = pytest.StashKey[str]()  # on each test that has requirements; empty if they are met
# An attribute of a report, which xdist carries from a worker to the controller.
_HAS_REQUIREMENTS = "mlx_has_requirements"
_HARDWARE_REASONS = pytest.StashKey[set[str]]()


def hardware_reason(config: pytest.Config, reason: str) -> str:
    """Note that a skip with this reason is the hardware's doing."""
    config.stash.setdefault(_HARDWARE_REASONS, set()).add(reason)
    return reason


class FailOnSkip:
    # The outermost wrapper, so that xfail cannot excuse the failure.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped and isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if reason in item.config.stash.get(_HARDWARE_REASONS, set()):
                report.outcome = "failed"
                report.longrepr = f"{reason} (--mlx-fail-on=skip)"
        return report


class RequirementsLog:
    def __init__(self) -> None:
        self._ran: dict[str, bool] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if SHORTFALL in item.stash:
            setattr(report, _HAS_REQUIREMENTS, True)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not getattr(report, _HAS_REQUIREMENTS, False):
            return
        # Whatever kept the body from running counts as a skip: the test is just as uncovered.
        if report.when == "setup":
            self._ran[report.nodeid] = report.passed
        elif report.when == "call":
            self._ran[report.nodeid] = not report.skipped or hasattr(report, "wasxfail")

    def ids(self, *, ran: bool) -> tuple[str, ...]:
        return tuple(sorted(nodeid for nodeid, outcome in self._ran.items() if outcome == ran))
