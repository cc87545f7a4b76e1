"""Showing that a long run is at work, and where its time went."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable

import pytest

_QUIET_SECONDS = 5


class Progress:
    def __init__(self, say: Callable[[str], None], prefix: str = "") -> None:
        self.say, self._prefix = say, prefix
        self._start = self._noted = self._said = time.monotonic()
        self._stage, self._seconds = "", defaultdict[str, float](float)

    def note(self, stage: str, at_once: bool = False) -> None:
        """Note that a stage begins, or goes on."""
        now = time.monotonic()
        self._seconds[self._stage] += now - self._noted
        self._stage, self._noted = stage, now
        self.tick(at_once)

    def tick(self, at_once: bool = False) -> None:
        """Say where the run is, unless something has just been said."""
        now = time.monotonic()
        if self._stage and (at_once or now - self._said >= _QUIET_SECONDS):
            self._said = now
            self.say(f"  {self._prefix}{self._stage}, after {now - self._start:.0f} s")

    def say_totals(self) -> None:
        self.note("")
        totals = (f"{stage} {seconds:.2f} s" for stage, seconds in self._seconds.items() if stage)
        self.say(f"  {self._prefix}{', '.join(totals)}")


def in_terminal(config: pytest.Config, prefix: str = "") -> Progress:
    return Progress(functools.partial(_write, config), prefix)


def _write(config: pytest.Config, line: str) -> None:
    terminal, capture = map(config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
    if terminal:
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            terminal.write_line(line)
            terminal.flush()
