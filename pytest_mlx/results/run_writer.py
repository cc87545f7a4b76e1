"""A result file that grows as benchmarks finish, so that a crash keeps those that did."""

import os
from dataclasses import replace
from pathlib import Path

from pytest_mlx.files import encode, is_stream, write_atomically
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import ENDING, dump_result, dump_run


class RunWriter:
    """Each result is written once, over the file's ending, which then follows it again. Raises OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ids: set[str] = set()
        self._size = 0

    def add(self, result: Result, run_so_far: Run) -> None:
        """`run_so_far` includes the result."""
        if is_stream(self.path):
            return  # a pipe gets the finished run, once
        intact = self._ids and self.path.exists() and self.path.stat().st_size == self._size
        try:
            # A plugin that reruns a test gives it a second result.
            if intact and result.id not in self._ids:
                self._append(result)
                self._ids.add(result.id)
            else:
                write_atomically(self.path, dump_run(replace(run_so_far, complete=False, judging=None)))
                self._ids = {one.id for one in run_so_far.results}
        except OSError:
            self._ids = set()
            raise
        self._size = self.path.stat().st_size

    def finish(self, run: Run) -> None:
        write_atomically(self.path, dump_run(run))

    def _append(self, result: Result) -> None:
        ending, addition = encode(ENDING), encode(f",\n{dump_result(result)}{ENDING}")
        with self.path.open("r+b", buffering=0) as file:
            # Spaces after the end are still valid JSON, so a full disk stops here and harms nothing.
            os.pwrite(file.fileno(), b" " * (len(addition) - len(ending)), self._size)
            if os.fstat(file.fileno()).st_size != self._size + len(addition) - len(ending):
                raise OSError(0, "the disk is full")
            os.pwrite(file.fileno(), addition, self._size - len(ending))
