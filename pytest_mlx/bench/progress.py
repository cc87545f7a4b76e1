"""Showing that a long benchmark is at work, and under -v where its time went."""

import contextlib
import time
from collections import defaultdict

import pytest

from pytest_mlx.report.formatting import one_line

_QUIET_SECONDS = 5


class Progress:
    def __init__(self, config: pytest.Config, benchmark_id: str) -> None:
        self._config, self._id = config, one_line(benchmark_id)
        self._start = self._noted = self._shown = time.perf_counter()
        self._stage, self._seconds = "first call", defaultdict[str, float](float)

    def note(self, stage: str) -> None:
        """Note that a call, or a round of calls, is about to be made for `stage`."""
        now = time.perf_counter()
        self._seconds[self._stage] += now - self._noted
        self._stage, self._noted = stage, now
        if stage and now - self._shown >= _QUIET_SECONDS:
            self._shown = now
            self._write(f"{stage}, after {now - self._start:.0f} s")

    def finish(self) -> None:
        self.note("")
        if self._config.get_verbosity() > 0:
            self._write(", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in self._seconds.items()))

    def _write(self, text: str) -> None:
        terminal, capture = map(self._config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(f"  {self._id}: {text}")
                terminal.flush()
