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
from pytest_mlx.paired.messages import Collected, Finished, Memory, Refused, RunTest, Timed
from pytest_mlx.results.codec import decode, encode

if TYPE_CHECKING:
    from pytest_mlx.bench.session import Benchmarking
    from pytest_mlx.paired.turn_taker import TurnTaker

# What would write the user's files a second time, wait for a keyboard, or start further processes.
_SWITCHED_OFF: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "benchmark_json", "benchmark_save", "benchmark_autosave", "numprocesses")),
    **dict.fromkeys(("mlx_save", "mlx_operators", "usepdb", "trace", "lf", "stepwise", "maxfail"), False),
    **dict.fromkeys(("report_log", "htmlpath", "json_report")),
    "log_file": os.devnull,
    "benchmark_compare": [],
    "benchmark_compare_fail": None,
    "benchmark_histogram": [],
}
_NO_SELECTION = {"keyword": "", "markexpr": "", "deselect": None}


def serve(job: Mapping[str, Any], channel: int, import_problem: Callable[[], str | None]) -> None:
    os.set_inheritable(channel, False)
    faulthandler.register(signal.SIGUSR1)
    with Connection(channel) as connection:
        sys.exit(pytest.main(list(job["arguments"]), [Worker(job, connection, import_problem)]))


class Worker:
    __name__ = WORKER_PLUGIN

    def __init__(
        self, job: Mapping[str, Any], connection: Connection, import_problem: Callable[[], str | None]
    ) -> None:
        self._job, self._connection, self._import_problem = job, connection, import_problem
        self._scratch = Path(job["scratch"])
        self._reports: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        settings = vars(config.option)
        settings.update(_SWITCHED_OFF, basetemp=str(self._scratch / "tmp"))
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
            given=True,
            save=False,
            fail_on=frozenset(),
            suite="on" if self._job["suite"] else "off",
            history=self._scratch / "history",
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        """A side's first worker probes the machine, and notes it for the later ones."""
        if (notes := self._scratch / "hardware.json").exists():
            reuse_machine(session.config, decode(HardwareInfo, json.loads(notes.read_bytes())))
        yield
        notes.write_text(json.dumps(real_machine(session.config), default=encode))

    def turn_taker(self, session: "Benchmarking") -> "TurnTaker":
        """Make this process's judge."""
        from pytest_mlx.paired.turn_taker import TurnTaker

        self._turns = TurnTaker(session, self._exchange, self._scratch / "memory.json")
        return self._turns

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # MLX is imported only now, after any conftest.py that sets its environment variables.
        from pytest_mlx.bench.session import is_benchmark

        if session.testsfailed:
            raise session.Interrupted("the tests cannot be collected")
        shared = benchmarking(session.config)
        trees = self._job["imports"]
        shared.in_working_tree = lambda text: text.replace(trees["tree"], trees["working_tree"])
        turns = self._turns
        items = {shared.in_working_tree(item.nodeid): item for item in session.items if is_benchmark(item)}
        gc.freeze()  # or each benchmark, and the exit, would scan every imported module for garbage
        command = self._exchange(Collected(tuple(items), turns.memory(), shared.recorder.run.versions))
        while isinstance(command, RunTest):
            item, turns.wanted, self._reports = items[command.test], command.wanted, []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(command.next_test or ""))
            command = self._exchange(self._finished(turns.memory()))
        return True

    def _finished(self, memory: Memory) -> Finished:
        failures = [one.longreprtext for one in self._reports if one.failed]
        skips = [
            getattr(one, "wasxfail", None) or str(one.longrepr[2] if type(one.longrepr) is tuple else "xfail")
            for one in self._reports
            if one.skipped
        ]
        return Finished(memory, next(iter(failures), None), next(iter(skips), None))

    def _exchange(self, reply: messages.Reply) -> object:
        """Send a reply, and return the next command; None once the coordinator has no more."""
        problem = None if isinstance(reply, Timed) else self._import_problem()
        self._send(Refused(problem) if problem else reply)
        try:
            return messages.load(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            return None

    def _send(self, reply: messages.Reply) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(messages.dump(reply))
