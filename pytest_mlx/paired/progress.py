"""Saying what a paired run is doing, and how long it may still take."""

import math
import time
from collections.abc import Callable

from pytest_mlx.judge.pairs import MIN_PAIRS
from pytest_mlx.report.formatting import one_line

_QUIET_SECONDS = 10  # between lines, within one pair


class Progress:
    def __init__(
        self, say: Callable[[str], None] = lambda line: None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.say, self._clock = say, clock
        self._title = self._test = ""
        self._said = self._start = self._deadline = math.inf
        self._planned = self._begun = 0  # runs of a test
        self._expected_end = -math.inf

    def pair(self, number: int, runs: int, timed: bool, deadline: float) -> None:
        """A pair starts, with so many runs of a test. None starts after the deadline unless it must."""
        if number == 1:
            self._start, self._begun, self._expected_end = self._clock(), 0, -math.inf
        required = MIN_PAIRS if timed else 1
        self._planned = self._begun + runs * max(1, required - number + 1)
        self._title = f"pair {number}"
        if timed and number <= MIN_PAIRS:
            self._title += f" of at least {MIN_PAIRS}"
        self._test, self._deadline, self._said = "", deadline, self._clock()

    def test(self, test: str) -> None:
        if not self._test:  # each pair gets a line
            self._said = -math.inf
        if self._begun:
            run_seconds = (self._clock() - self._start) / self._begun
            self._expected_end = self._clock() + run_seconds * (self._planned - self._begun)
        self._test, self._begun = test, self._begun + 1
        self.tick()

    def tick(self) -> None:
        """Say where the run is, unless that has just been said."""
        if (now := self._clock()) - self._said >= _QUIET_SECONDS:
            self.say(f"  {self._title}: {one_line(self._test) or 'collecting'}{self._time_left(now)}")
            self._said = now

    def _time_left(self, now: float) -> str:
        if now < self._deadline < math.inf:
            return f" (inconclusive; up to {self._deadline - now:.0f} s left)"
        return f" (about {math.ceil(self._expected_end - now)} s left)" if now < self._expected_end else ""
