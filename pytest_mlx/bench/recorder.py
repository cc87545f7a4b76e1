"""The record of a run: each result once its test has ended, then the files and the summary."""

from __future__ import annotations  # pytest 8.1 does not export TerminalReporter

import functools
import json
import os
import sys
import unittest
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_mlx.bench.environment import publishable, start_run
from pytest_mlx.bench.vanished import is_of
from pytest_mlx.compat import pytest_benchmark
from pytest_mlx.files import to_json, write_atomically
from pytest_mlx.machine.current import machine
from pytest_mlx.options import SUITE_ID, get_options, is_benchmark
from pytest_mlx.report import terminal
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.outputs import write_reports
from pytest_mlx.report.wording import worded
from pytest_mlx.repository import Repository
from pytest_mlx.results.history import file_name
from pytest_mlx.results.records import Finding, Result, Run
from pytest_mlx.results.result_file import decode_result, dump_run
from pytest_mlx.selection.hooks import requirements_log


@dataclass
class _Held:
    """What a test has measured. It counts only if the rest of the test does not raise."""

    results: dict[str, tuple[Result, Any]] = field(default_factory=dict)  # with pytest-benchmark's fixture
    failures: dict[str, str] = field(default_factory=dict)  # both by the benchmark's id
    raised: BaseException | None = None  # for those failures
    survived: bool = False
    error: str | None = None  # the first
    subtest_errors: list[Result] = field(default_factory=list)


_HELD = pytest.StashKey[_Held]()
_FROM_WORKER = "mlx_recorded"  # the name under which xdist carries a worker's findings to its controller
READS_TIMINGS = "reads timings"  # begins the reason of a skip that leaves the results and the gates standing


def _reads_timings(error: BaseException | None) -> bool:
    return isinstance(error, pytest.skip.Exception) and str(error).startswith(READS_TIMINGS)


class Recorder:
    def __init__(self, config: pytest.Config, measuring: bool, writing: bool) -> None:
        self._config, self._options = config, get_options(config)
        self._measuring, self.writing = measuring, writing
        self._results: dict[str, Result] = {}
        self._warnings: dict[str, None] = {}  # a set that keeps its order
        self._errors: dict[Path | str, str] = {}
        self._annotations: list[str] = []

    @functools.cached_property
    def run(self) -> Run:
        timing = self._measuring and not self._options.count_only
        run = start_run(machine(self._config), self._config.rootpath, os.environ, timing)
        is_typed = any(
            str(word).startswith("--mlx-tolerance") for word in self._config.invocation_params.args
        )
        return run if is_typed else replace(run, tolerance=self._options.tolerance)

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(self._results.values())

    def warn(self, message: str) -> None:
        """Not a Python warning: a project that turns those into errors must not fail for a stray file."""
        self._warnings[message] = None

    def located(self, result: Result, item: pytest.Item) -> Result:
        """Return the result with its test's file, from the repository's root, and its line."""
        path, line, _ = item.reportinfo()
        file = Path(os.path.relpath(os.path.realpath(path), self.repository.root)).as_posix()
        return replace(result, file=file, line=None if line is None else line + 1)

    def hold(self, item: pytest.Item, benchmark: Any, result: Result) -> None:
        results = item.stash.setdefault(_HELD, _Held()).results
        if result.id in results:
            pytest.fail(
                f"a rate and a named benchmark are both called {result.id}: rename one", pytrace=False
            )
        results[result.id] = result, benchmark
        if result.failure:
            self.fail_later(item, result.id, result.failure)

    def fail_later(self, item: pytest.Item, benchmark_id: str, failure: str) -> None:
        item.stash.setdefault(_HELD, _Held()).failures[benchmark_id] = failure

    def drop(self, item: pytest.Item, subtest_id: str) -> None:
        """Forget what a subtest has measured. Call it while handling the subtest's exception."""
        if _reads_timings(error := sys.exception()):
            return
        held = item.stash.setdefault(_HELD, _Held())
        if self._measuring and not isinstance(error, pytest.skip.Exception | unittest.SkipTest):
            raised = self._raised(subtest_id, f"{type(error).__name__}: {error}")
            held.subtest_errors.append(self.located(raised, item))
        for key in [key for key in held.results if is_of(subtest_id, key)]:
            del held.results[key]
            held.failures.pop(key, None)

    def _raised(self, benchmark_id: str, error: str) -> Result:
        finding = Finding("error", "raised", fails=True, details=(publishable(error, self._config.rootpath),))
        kind = "error" if benchmark_id.startswith(f"{SUITE_ID}::") else None
        return worded(Result(benchmark_id, None, outcome="failed", kind=kind, findings=(finding,)))

    @functools.cached_property
    def repository(self) -> Repository:
        """The project's; or its rootdir, if it has none."""
        root = self._config.rootpath
        return Repository(Path(Repository(root).answer("rev-parse", "--show-toplevel") or root).resolve())

    @functools.cached_property
    def _history_file(self) -> Path | None:
        saving = self._options.save and self._measuring and not self._options.only_selects
        return self._options.history / file_name(self.run) if saving else None

    # Gates fail a test after its body, so that its own assertions on the output come first.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        except pytest.skip.Exception as skip:
            if _reads_timings(skip):
                self._fail_if_gated(item)
            raise
        self._fail_if_gated(item)

    def _fail_if_gated(self, item: pytest.Item) -> None:
        if held := item.stash.get(_HELD, None):
            held.survived = True
            if held.failures:
                messages = (
                    text if key == item.nodeid else f"{one_line(key.removeprefix(item.nodeid)[2:])}: {text}"
                    for key, text in held.failures.items()
                )
                held.raised = pytest.fail.Exception("\n".join(messages), pytrace=False)
                raise held.raised from None

    # Outermost, to see the outcome once xfail has had its say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and self._measuring and is_benchmark(item):
            failed = item.stash.setdefault(_HELD, _Held())
            failed.error = failed.error or (call.excinfo.exconly() if call.excinfo else report.longreprtext)
        held = item.stash.get(_HELD, None)
        error = call.excinfo.value if call.excinfo else None
        if held and held.raised and _reads_timings(error):  # unittest has reported the skip, not the gate
            error, report.outcome, report.longrepr = held.raised, "failed", str(held.raised)
        # A subtest is reported while its test still runs.
        if held and held.survived and not report.passed and not _reads_timings(error):
            gated = error is not None and error is held.raised
            if report.when == "call" and call.excinfo and not gated:
                held.survived = False  # unittest reports a failure or a skip without raising it
            outcome = "xfailed" if hasattr(report, "wasxfail") else "failed"
            for key, (result, fixture) in held.results.items():
                if result.failure or not gated:
                    held.results[key] = replace(result, outcome=outcome), fixture
        if held and report.when == "teardown":
            del item.stash[_HELD]
            kept = self._keep_held(item, held)
            if hasattr(self._config, "workerinput"):
                setattr(report, _FROM_WORKER, list(map(to_json, kept)))
        return report

    def _keep_held(self, item: pytest.Item, held: _Held) -> list[Result]:
        """Keep what a test has measured, or else its error. Return the results."""
        kept = held.subtest_errors
        if held.survived:
            for result, fixture in held.results.values():
                kept.append(result)
                if result.seconds and not result.rate_of and (result.outcome == "passed" or result.failure):
                    pytest_benchmark.hand_over(fixture, result)
        elif held.error:
            kept.append(self.located(self._raised(item.nodeid, held.error), item))
        for result in kept:
            self._keep(result)
        return kept

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Under xdist, keep the results that a worker has attached to its report."""
        for text in getattr(report, _FROM_WORKER, ()) if self.writing else ():
            self._keep(decode_result(Path(report.fspath), json.loads(text)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if output := getattr(node, "workeroutput", {}).get(_FROM_WORKER):
            self._warnings.update(dict.fromkeys(output["warnings"]))
            self.add_vanished(output["vanished"])

    def add_vanished(self, ids: Iterable[str]) -> None:
        self.run = replace(self.run, vanished=tuple(sorted({*self.run.vanished, *ids})))

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Add findings on the whole run, or on benchmarks that have no result."""
        distinct = {(one.status, one.name): one for one in (*self.run.findings, *findings)}
        self.run = replace(self.run, findings=tuple(distinct.values()))

    def _keep(self, result: Result) -> None:
        self._results.pop(result.id, None)  # a plugin that reruns a test gives it a second result
        self._results[result.id] = result
        if self.writing:  # at once, so that a crash keeps the finished results
            self._write(replace(self.run, results=self.results, complete=False, judging=None))

    def _write(self, run: Run) -> None:
        for path in filter(None, (self._options.json, self._history_file if run.results else None)):
            try:
                write_atomically(path, dump_run(run))
                self._errors.pop(path, None)
            except OSError as error:
                self._errors[path] = f"cannot write {path}: {error.strerror}"

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        options = self._options
        if hasattr(self._config, "workeroutput") and self._measuring:
            found = {"warnings": list(self._warnings), "vanished": list(self.run.vanished)}
            self._config.workeroutput[_FROM_WORKER] = found
        wanted = self._results or options.json or options.markdown or options.html or options.bench
        if not self.writing or not wanted or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        ran_to_its_end = exitstatus not in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self.run = replace(
            self.run,
            results=self.results,
            complete=ran_to_its_end and not session.shouldfail,
            requirements=requirements_log(self._config),
        )
        self._write(self.run)
        for message in write_reports(self.run, options, os.environ, self._annotations.append):
            self._errors[message] = message
        timed = self._results or self.run.judging  # the floor's test, run alone, leaves no result
        if options.bench and not timed and exitstatus == pytest.ExitCode.OK:
            self._errors[""] = (
                "nothing was counted: no test that uses mlx_benchmark ran (-rs shows skips)"
                if options.count_only
                else "--mlx-bench timed nothing: every benchmark was skipped (-rs says why)"
            )
        if self._errors and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        pytest_benchmark.hide_table(self._config, set(self._results))
        notes = [f"warning: {message}" for message in self._warnings]
        if self._options.save and self._results and self.writing:
            if self._history_file is None:
                notes.append("not saved: a simulated run never joins the history")
            elif self._history_file not in self._errors:
                notes.append(
                    f"saved to {os.path.relpath(self._history_file, self._config.invocation_params.dir)}"
                )
        has_news = self._results or notes or self._errors or self.run.judging
        if self.writing and (has_news or (self._options.bench and (self.run.vanished or self.run.findings))):
            terminal.write_summary(terminalreporter, self.run, notes, list(self._errors.values()))
        for line in self._annotations:
            terminalreporter.write_line(line)
