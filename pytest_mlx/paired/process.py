"""A worker process as the coordinator sees it."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, cast

from pytest_mlx.paired import launch, messages
from pytest_mlx.paired.messages import Collected, Command, Finished, Offer, Refused
from pytest_mlx.paired.sides import Invocation, Side

PATIENCE_SECONDS = 120.0  # a side that is silent for this long, and for the time limit, has hung
_POLL_SECONDS = 0.5
_EXIT_SECONDS = 10
_OUTPUT_BYTES = 16_000  # room for a whole stack, whose innermost frame comes first


class SideError(ValueError):
    """A side cannot be measured. The message names it, and ends with its output."""

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(f"{summary} {details}".strip())
        self.summary = summary


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Meanwhile a cancelled job unwinds as Ctrl-C does, and leaves nothing."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pytest-mlx-"))).resolve()


@dataclass(frozen=True)
class Launcher:
    """Starts the workers of two sides."""

    invocation: Invocation
    sides: tuple[Side, Side]
    modified: Sequence[str]  # the files that differ between them
    scratch: Path
    limit_seconds: float

    def __call__(self, side: Side) -> "WorkerProcess":
        index = self.sides.index(side)
        scratch = self.scratch / f"worker-{index}"
        job = self.invocation.job(side, self.sides[1 - index], self.modified, scratch)
        folder, rootdir = (
            self.invocation.place(one, side) for one in (self.invocation.folder, self.invocation.rootdir)
        )
        for needed in (scratch, folder, rootdir):  # the change may have added the last two
            needed.mkdir(parents=True, exist_ok=True)
        (job_file := scratch / "job.json").write_text(json.dumps(job), encoding="utf-8")
        patience = max(self.limit_seconds, PATIENCE_SECONDS)
        return WorkerProcess(side, job_file, folder, self.invocation.environ, patience)


class WorkerProcess:
    """A context manager: on leaving it, the worker and whatever it started are gone."""

    def __init__(
        self, side: Side, job_file: Path, folder: Path, environ: Mapping[str, str], patience_seconds: float
    ) -> None:
        self.side, self.held_bytes = side, 0
        self._patience_seconds, self._doing = patience_seconds, "collecting its tests"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._channel, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [side.python or sys.executable, "-uP", launch.__file__, job_file, str(theirs.fileno())],
                cwd=folder,
                env={**environ, "PWD": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self) -> "WorkerProcess":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        try:
            self._channel.close()  # the worker then tears its fixtures down
            self._wait(_EXIT_SECONDS if error is None else _POLL_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses an ended group
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._output.close()

    @functools.cached_property
    def collected(self) -> Collected:
        """Wait for the worker's first message."""
        return cast(Collected, self._reply())

    def ask(self, command: Command) -> object:
        if isinstance(command, messages.RunTest):
            self._doing = f"running {command.test}"
        with contextlib.suppress(ConnectionError):  # _reply() finds out why
            self._channel.send_bytes(messages.dump(command))
        return self._reply()

    def _reply(self) -> object:
        deadline = time.monotonic() + self._patience_seconds
        # A process that the worker forked can hold the channel open after the worker's end.
        while not self._channel.poll(_POLL_SECONDS):
            if self._process.poll() is not None:
                self._ended()
            if time.monotonic() > deadline:
                self._hung()
        try:
            reply = messages.load(self._channel.recv_bytes())
        except (EOFError, ConnectionError):
            self._ended()
        if isinstance(reply, Refused):
            raise SideError(f"{self.side.name} cannot be measured: {reply.reason}")
        if isinstance(reply, Collected | Offer | Finished):
            self.held_bytes = reply.memory.held_bytes
        return reply

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _ended(self) -> NoReturn:
        self._wait(_EXIT_SECONDS)
        status = self._process.returncode or 0
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"stopped (exit status {status})"
        output = self._last_output()
        imports = "ImportError" in output or "ModuleNotFoundError" in output
        advice = "If it needs other packages or its own build, see --mlx-against-python. " * imports
        raise SideError(f"{self.side.name} {how} while {self._doing}.", f"{advice}Its output:\n{output}")

    def _hung(self) -> NoReturn:
        self._process.send_signal(signal.SIGUSR1)  # it prints its stack
        self._wait(_POLL_SECONDS)
        raise SideError(
            f"{self.side.name} gave no answer for {self._patience_seconds:g} s while {self._doing}.",
            f"If it needs longer, raise --mlx-against-time. Its output:\n{self._last_output()}",
        )

    def _last_output(self) -> str:
        size = os.fstat(file := self._output.fileno()).st_size
        start = max(0, size - _OUTPUT_BYTES)
        return os.pread(file, _OUTPUT_BYTES, start).decode(errors="replace").strip()
