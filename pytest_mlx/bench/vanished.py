"""Telling a benchmark that is gone or skipped from one that this run did not select."""

import os
from collections.abc import Generator, Iterable

import pytest

from pytest_mlx.bench.environment import publishable
from pytest_mlx.options import SUITE_ID
from pytest_mlx.results.records import Finding


class Unmeasured:
    """A plugin that sees what was collected, selected or not, and how the tests and subtests have ended."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._children: dict[str, set[str]] = {}  # of each file and class that pytest has looked into
        self._ended: set[str] = set()
        self._cut_short: set[str] = set()
        self._skips: dict[str, str] = {}

    # Innermost, to see a collector's children before any plugin filters them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        # Under --lf, pytest answers for some files without looking into them.
        if report.passed and not self._config.getoption("lf", False):
            self._children.setdefault(report.nodeid, set()).update(child.nodeid for child in report.result)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped:
            self._skips[report.nodeid] = why_skipped(report)
        if not report.passed:
            self._cut_short.add(report.nodeid)
        elif report.when == "teardown":
            self._ended.add(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport  # a whole file may skip itself

    def skipped(self, unmeasured: Iterable[str]) -> list[Finding]:
        return [
            Finding("gate", "skipped", name=one, details=(publishable(reason, self._config.rootpath),))
            for one in sorted(unmeasured)
            for test, reason in self._skips.items()
            if is_of(test, one)
        ]

    def is_gone(self, benchmark: str) -> bool:
        """Only running a test shows which names it still has."""
        node = benchmark.partition("::")[0]
        if node == SUITE_ID:
            return False
        if not os.path.exists(self._config.rootpath / node):  # noqa: PTH110 (pathlib's raises for a long name)
            return True
        while node in self._children:
            node = next((child for child in self._children[node] if is_of(child, benchmark)), "")
            if not node:
                return True
        return any(is_of(test, benchmark) for test in self._ended - self._cut_short)


def is_of(test: str, benchmark: str) -> bool:
    return f"{benchmark}::".startswith(f"{test}::")


def why_skipped(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return f"xfail {getattr(report, 'wasxfail', '')}".strip()
