"""Telling a benchmark that is gone or skipped from one that this run did not select."""

import os
from collections.abc import Iterable
from pathlib import Path

import pytest

from pytest_mlx.bench.environment import publishable
from pytest_mlx.options import SUITE_ID
from pytest_mlx.results.records import Finding


class Collected:
    """The children of each file and class that pytest has looked into, selected or not."""

    def __init__(self, config: pytest.Config) -> None:
        self._rootdir = config.rootpath
        # Under --lf, pytest answers for some files without looking into them.
        self._trusted = not config.getoption("lf", False)
        self._children: dict[str, set[str]] = {}

    def add(self, report: pytest.CollectReport) -> None:
        if report.passed and self._trusted:
            self._children.setdefault(report.nodeid, set()).update(child.nodeid for child in report.result)

    def vanished(self, ids: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(filter(self._is_gone, ids)))

    def _is_gone(self, result_id: str) -> bool:
        parent = result_id.partition("::")[0]
        if parent == SUITE_ID:
            return False
        if parent not in self._children:
            return not os.path.exists(self._rootdir / parent)  # noqa: PTH110 (pathlib's raises for a long name)
        while (children := self._children.get(parent)) is not None and result_id not in children:
            inner = next((child for child in children if result_id.startswith(f"{child}::")), None)
            if inner is None:
                return True
            parent = inner
        return False


class Outcomes:
    """How the tests have ended, subtests included. Only running one shows which names it still has."""

    def __init__(self) -> None:
        self._ended: set[str] = set()
        self._cut_short: set[str] = set()
        self._skips: dict[str, str] = {}

    def add(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped:
            self._skips[report.nodeid] = why_skipped(report)
        if not report.passed:
            self._cut_short.add(report.nodeid)
        elif report.when == "teardown":
            self._ended.add(report.nodeid)

    def skipped(self, unmeasured: Iterable[str], root: Path) -> list[Finding]:
        return [
            Finding("gate", "skipped", name=one, details=(publishable(reason, root),))
            for one in sorted(unmeasured)
            for test, reason in self._skips.items()
            if f"{one}::".startswith(f"{test}::")
        ]

    def vanished(self, unmeasured: Iterable[str]) -> list[str]:
        prefixes = tuple(f"{test}::" for test in self._ended - self._cut_short)
        return [one for one in unmeasured if f"{one}::".startswith(prefixes) and not one.startswith(SUITE_ID)]


def why_skipped(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return f"xfail {getattr(report, 'wasxfail', '')}".strip()
