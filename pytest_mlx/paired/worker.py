"""One side's pytest process, which runs the tests that the coordinator names."""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Generator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_mlx.bench.start import benchmarking
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.machine.current import real_machine, reuse_machine
from pytest_mlx.options import WORKER_PLUGIN, override_options
from pytest_mlx.paired import messages
from pytest_mlx.paired.messages import Checked, Collected, Finished, Offer, Proceed, Refused, RunTest, Timed
from pytest_mlx.paired.own_code import OwnCodeWatch
from pytest_mlx.results.codec import decode, encode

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
_NO_SELECTION = {"keyword": "", "markexpr": "", "deselect": None}


def serve(job: Mapping[str, Any], channel: int, import_problem: Callable[[], str | None]) -> None:
    os.set_inheritable(channel, False)
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with Connection(channel) as connection:
        sys.exit(pytest.main(list(job["arguments"]), [Worker(job, connection, import_problem)]))


class Worker:
    __name__ = WORKER_PLUGIN
    command: RunTest

    def __init__(
        self, job: Mapping[str, Any], connection: Connection, import_problem: Callable[[], str | None]
    ) -> None:
        self._job, self._connection, self._import_problem = job, connection, import_problem
        self._scratch = Path(job["scratch"])
        self._tree, self._working_tree = job["imports"]["tree"], job["imports"]["working_tree"]
        self._watch = OwnCodeWatch(Path(self._tree), map(Path, job["borrowed"]), job["replaced"])
        self._reports: list[pytest.TestReport] = []
        self._collection_errors: dict[str, str] = {}
        self._timeout: tuple[pytest.Item, object] | None = None  # pytest-timeout's, while its timer runs

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        settings = vars(config.option)
        settings.update(_SWITCHED_OFF, basetemp=str(self._scratch / "tmp"))
        if settings.get("randomly_seed") in ("default", "last"):
            settings["randomly_seed"] = self._job["randomly_seed"]
        if self._job["files"] is not None:
            # The change has done the selecting. The base's tests may be marked otherwise.
            settings.update(_NO_SELECTION)
            config.args = self._job["files"]
        self._override_options(config)
        try:
            return (yield)
        finally:
            if problem := self._import_problem():  # it explains a failure to start better than the output
                self._send(Refused(problem))

    def _override_options(self, config: pytest.Config) -> None:
        override_options(
            config,
            **dict.fromkeys(("against", "against_python", "json", "markdown", "html", "min_efficiency")),
            **({"device": self._job["device"]} if self._job["device"] else {}),
            bench=True,
            count_only=self._job["count_only"],
            profile=self._job["profile"],
            given=True,
            save=False,
            fail_on=frozenset(),
            suite="on" if self._job["suite"] else "off",
            history=self._scratch / "history",
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        """An environment's first worker probes the machine, and notes it for the later ones."""
        if is_noted := (notes := Path(self._job["hardware"])).exists():
            reuse_machine(session.config, decode(HardwareInfo, json.loads(notes.read_bytes())))
        yield
        if not is_noted:
            notes.write_text(json.dumps(real_machine(session.config), default=encode))

    def turn_taker(self, session: "Benchmarking") -> "TurnTaker":
        """Make this process's judge."""
        # MLX is imported only now, after any conftest.py that sets its environment variables.
        from pytest_mlx.paired.turn_taker import TurnTaker

        session.in_working_tree = self._in_working_tree
        self._turns = TurnTaker(session, self, self._watch, self._scratch)
        session.known_work = self._turns.known_work
        return self._turns

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors[report.nodeid] = report.longreprtext

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        if not self.command.work_known:
            self._watch.start()
        try:
            yield
        finally:
            self._watch.stop()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: object) -> None:
        self._timeout = item, settings

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._timeout = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from pytest_mlx.bench.session import is_benchmark
        from pytest_mlx.paired.matching import by_shared_id

        if session.testsfailed and not self._job["borrowed"]:
            raise session.Interrupted("the tests cannot be collected")
        items = by_shared_id(
            list(filter(is_benchmark, session.items)), self._scratch.parent, self._in_working_tree
        )
        versions = benchmarking(session.config).recorder.run.versions
        command = self.exchange(
            Collected(tuple(items), self._turns.room(), versions, self._collection_errors)
        )
        while isinstance(command, RunTest):
            item, self.command, self._reports = items[command.test], command, []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(command.next_test or ""))
            command = self.exchange(self._finished())
        gc.freeze()  # or the exit would scan every imported module for garbage
        return True

    def exchange(self, reply: messages.Reply) -> object:
        """Send a reply, and return the next command; None once the coordinator has no more."""
        if isinstance(reply, Offer):  # the wait for the other side is not the test's time
            self._paused_timeout = self._timeout
            if self._timeout:
                self._timeout[0].config.hook.pytest_timeout_cancel_timer(item=self._timeout[0])
        problem = None if isinstance(reply, Timed | Checked) else self._import_problem()
        self._send(Refused(problem) if problem else reply)
        try:
            command = messages.load(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            return None
        if isinstance(command, Proceed) and self._paused_timeout:
            item, settings = self._paused_timeout
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)
        return command

    def _in_working_tree(self, text: str) -> str:
        return text.replace(self._tree, self._working_tree)

    def _finished(self) -> Finished:
        failures = [report.longreprtext for report in self._reports if report.failed]
        skips = [_why_skipped(report) for report in self._reports if report.skipped]
        return Finished(self._turns.room(), next(iter(failures), None), next(iter(skips), None))

    def _send(self, reply: messages.Reply) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(messages.dump(reply))


def _why_skipped(report: pytest.TestReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "xfail"
    return getattr(report, "wasxfail", None) or reason
