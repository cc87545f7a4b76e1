"""One side's pytest process, which runs the tests that the driver names."""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import pytest

from pytest_mlx.machine.current import reuse_machine
from pytest_mlx.options import WORKER_PLUGIN, is_benchmark, override_options
from pytest_mlx.paired.messages import Collected, Finished, Offer, Refused, RunTest, Side
from pytest_mlx.paired.sides import Invocation

if TYPE_CHECKING:
    from pytest_mlx.bench.session import Benchmarking
    from pytest_mlx.paired.turn_taker import TurnTaker

# What would write the user's files a second time, wait for a keyboard, or start further processes.
_SWITCHED_OFF: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "benchmark_json", "benchmark_save", "benchmark_autosave", "numprocesses")),
    **dict.fromkeys(
        ("mlx_save", "mlx_profile", "mlx_operators", "usepdb", "trace", "lf", "stepwise", "maxfail"), False
    ),
    **dict.fromkeys(("report_log", "htmlpath", "json_report", "distload")),
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
    "benchmark_compare": [],
    "benchmark_compare_fail": None,
    "benchmark_histogram": [],
}
_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("against", "against_python", "json", "markdown", "html", "min_efficiency", "save")),
    "bench": True,
    "given": True,
    "fail_on": frozenset(),
}


def serve(connection: Connection, import_problem: Callable[[], str | None]) -> None:
    os.set_inheritable(connection.fileno(), False)
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    worker = Worker(connection, import_problem)
    sys.exit(pytest.main(worker.invocation.arguments_for(worker.side, worker.scratch), [worker]))


class Worker:
    __name__ = WORKER_PLUGIN
    invocation: Invocation
    side: Side
    command: RunTest  # the one being carried out

    def __init__(self, connection: Connection, import_problem: Callable[[], str | None]) -> None:
        self._connection, self._import_problem = connection, import_problem
        self.invocation, self.side, self.scratch = connection.recv()
        self._reports: list[pytest.TestReport] = []
        self._deselected: list[pytest.Item] = []
        self._collection_errors: dict[str, str] = {}
        self._timeout: tuple[pytest.Item, object] | None = None  # pytest-timeout's, while its timer runs

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        invocation, settings = self.invocation, vars(config.option)
        settings.update(_SWITCHED_OFF, basetemp=f"{self.scratch}/tmp")
        if settings.get("randomly_seed") in ("default", "last"):
            settings["randomly_seed"] = invocation.randomly_seed
        if invocation.files is not None:
            config.args = invocation.test_files(self.side)
        override_options(config, **_OPTIONS, **invocation.options, history=self.scratch / "history")
        if hardware := invocation.hardware.get(self.side.python):
            reuse_machine(config, hardware)
        try:
            return (yield)
        finally:
            if problem := self._import_problem():  # it explains a failure to start better than the output
                self._send(Refused(problem))

    def turn_taker(self, session: "Benchmarking") -> "TurnTaker":
        """Make this process's judge."""
        # MLX is imported only now, after any conftest.py that sets its environment variables.
        from pytest_mlx.paired.turn_taker import TurnTaker

        self._session, self._turns = session, TurnTaker(session, self)
        return self._turns

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors[report.nodeid] = report.longreprtext

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += items

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: object) -> None:
        self._timeout = item, settings

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._timeout = None

    @contextlib.contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """The wait for the other side is not the test's time."""
        with contextlib.ExitStack() as stack:
            if self._timeout:
                item, settings = self._timeout
                item.ihook.pytest_timeout_cancel_timer(item=item)
                stack.callback(item.ihook.pytest_timeout_set_timer, item=item, settings=settings)
            yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from pytest_mlx.bench.vanished import why_skipped
        from pytest_mlx.bench.workload_identity import shared_ids

        invocation, errors = self.invocation, self._collection_errors
        if not self.side.borrowed and any(
            invocation.rootdir / node not in invocation.optional for node in errors
        ):
            raise session.Interrupted("the tests cannot be collected")
        # The change has done the selecting. The base's tests may be marked otherwise.
        found = list(filter(is_benchmark, [*session.items, *self._deselected]))
        ids, items = shared_ids(found, invocation.ids, self._session.in_working_tree)
        selected = tuple(test for test, item in items.items() if item not in self._deselected)
        run = self._session.recorder.run
        command = self.exchange(
            Collected(self._turns.room(), run.hardware, run.versions, ids, tuple(items), selected, errors)
        )
        while isinstance(command, RunTest):
            item, self._reports = items[command.test], []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(command.next_test or ""))
            failure = next((report.longreprtext for report in self._reports if report.failed), None)
            skipped = next((why_skipped(report) for report in self._reports if report.skipped), None)
            command = self.exchange(Finished(self._turns.room(), failure, skipped))
        gc.freeze()  # or the exit would scan every imported module for garbage
        return True

    def exchange(self, reply: object) -> object:
        """Send a reply, and return the next command; None once the driver has no more."""
        problem = self._import_problem() if isinstance(reply, Collected | Offer | Finished) else None
        self._send(Refused(problem) if problem else reply)
        try:
            command = self._connection.recv()
        except (EOFError, ConnectionError):
            return None
        if isinstance(command, RunTest):
            self.command = command
        return command

    def _send(self, reply: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.send(reply)
