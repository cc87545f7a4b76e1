"""A worker process as the coordinator sees it."""

import contextlib
import fcntl
import functools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from pytest_mlx.paired import launch
from pytest_mlx.paired.messages import Collected, Finished, Offer, Refused, RunTest, Side
from pytest_mlx.paired.sides import Invocation

SHARED_RESOURCE = "If a fixture holds a port or a lock, add --mlx-against-turns=process."
PATIENCE_SECONDS = 120.0  # a side that is idle for this long, and for the time limit, has hung
_SCRATCH = "pytest-mlx-run-"
_WORKING_SHARE = 0.01  # of one core; polling a lock takes less
_POLL_SECONDS = 0.5
_EXIT_SECONDS = 10
_OUTPUT_BYTES = 16_000  # room for a whole stack, whose innermost frame comes first


class SideError(ValueError):
    """A side cannot be measured. The message names it, and ends with its output."""

    def __init__(self, side: Side, test: str | None, message: str) -> None:
        super().__init__(message)
        self.side, self.test = side, test


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Meanwhile a cancelled job unwinds as Ctrl-C does, and leaves nothing."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        _remove_abandoned_folders()
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH))
        stack.enter_context(_locked(folder))
        yield Path(folder).resolve()


def _remove_abandoned_folders() -> None:
    """A run that was killed has left its folder, and its lock has ended with it."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        # An empty one may be about to get its lock.
        with contextlib.suppress(OSError, StopIteration):
            next(folder.iterdir())
            with _locked(folder):
                shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class WorkerProcess:
    """A context manager: on leaving it, the worker and whatever it started are gone."""

    def __init__(
        self, side: Side, invocation: Invocation, limit_seconds: float, while_waiting: Callable[[], None]
    ) -> None:
        folder = invocation.place(invocation.folder, side)
        scratch = invocation.scratch / f"worker-{abs(hash(side))}"
        for needed in (scratch, folder, invocation.place(invocation.rootdir, side)):
            needed.mkdir(parents=True, exist_ok=True)  # the change may have added the last two
        imports = invocation.folder_first, invocation.imports(side)
        self.side, self._hardware, self._while_waiting = side, invocation.hardware, while_waiting
        self.state: Collected | Offer | Finished | None = None  # where it waits, by its own last word
        self._patience_seconds = max(limit_seconds, PATIENCE_SECONDS)
        self._test: str | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._channel, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [side.python or sys.executable, "-uP", launch.__file__, str(theirs.fileno())],
                cwd=folder,
                # Else the order of a set, and so perhaps the work, differs between the sides.
                env={"PYTHONHASHSEED": "0", **invocation.environ, "PWD": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.send(imports, (invocation, side, scratch))

    def __enter__(self) -> "WorkerProcess":
        return self

    def __exit__(self, *error: object) -> None:
        try:
            # Either way the worker tears its fixtures down. A second Ctrl-C ends the wait for that.
            self._channel.close()
            if self._is_busy:
                self._process.send_signal(signal.SIGINT)
            self._wait(_EXIT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses an ended group
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._output.close()

    @property
    def held_bytes(self) -> int:
        return self.state.room.held_bytes if self.state else 0

    @functools.cached_property
    def collected(self) -> Collected:
        """Wait for the worker's first message."""
        collected: Collected = self._reply()
        self._hardware[self.side.python] = collected.hardware
        return collected

    def send(self, *messages: object) -> None:
        self._is_busy = True
        with contextlib.suppress(ConnectionError):  # _reply() finds out why
            for message in messages:
                self._channel.send(message)

    def ask(self, command: object) -> Any:
        if isinstance(command, RunTest):
            self._test = command.test
        self.send(command)
        return self._reply()

    def _reply(self) -> Any:
        deadline, used = time.monotonic() + self._patience_seconds, None
        # A process that the worker forked can hold the channel open after the worker's end.
        while not self._channel.poll(_POLL_SECONDS):
            if self._process.poll() is not None:
                self._ended()
            self._while_waiting()
            if used is None:
                used = self._cpu_seconds()
            elif time.monotonic() > deadline:
                before, used = used, self._cpu_seconds()
                if abs(used - before) < _WORKING_SHARE * self._patience_seconds:
                    self._hung()
                deadline = time.monotonic() + self._patience_seconds
        try:
            reply = self._channel.recv()
        except (EOFError, ConnectionError):
            self._ended()
        self._is_busy = False
        if isinstance(reply, Refused):
            raise SideError(self.side, self._test, f"{self.side.name} cannot be measured: {reply.reason}")
        if isinstance(reply, Collected | Offer | Finished):
            self.state = reply
        return reply

    def _cpu_seconds(self) -> float:
        """Its sign of life. A thread in the worker could not tell work from a wait, and would disturb it."""
        seconds = 0.0
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                seconds += sum(process.cpu_times()[:4])  # with the children that have ended
        return seconds

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _ended(self) -> NoReturn:
        self._wait(_EXIT_SECONDS)
        status = self._process.returncode or 0
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"stopped (exit status {status})"
        self._fail(how, "If it needs other packages or its own build, see --mlx-against-python.")

    def _hung(self) -> NoReturn:
        self._process.send_signal(signal.SIGUSR1)  # it prints its stack
        self._wait(_POLL_SECONDS)
        self._fail(
            f"gave no answer and did no work for {self._patience_seconds:g} s",
            f"{SHARED_RESOURCE} If it needs longer, raise --mlx-against-time.",
        )

    def _fail(self, what: str, advice: str) -> NoReturn:
        file = self._output.fileno()
        start = max(0, os.fstat(file).st_size - _OUTPUT_BYTES)
        output = os.pread(file, _OUTPUT_BYTES, start).decode(errors="replace").strip()
        doing = f"running {self._test}" if self._test else "collecting its tests"
        raise SideError(
            self.side, self._test, f"{self.side.name} {what} while {doing}.\n{advice} Its output:\n{output}"
        )
