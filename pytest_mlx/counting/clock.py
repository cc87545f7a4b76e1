"""A clock that advances by the estimated time, so that code which times itself reports estimated rates."""

import contextlib
import functools
import operator
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from pytest_mlx.counting.lines import is_passed_over
from pytest_mlx.counting.work import LineWork, Weights
from pytest_mlx.measure.intercept import EVALUATING, intercepted, observing

SLOWLY = 16  # a pace that no real clock has by chance
_CLOCKS = ("perf_counter", "monotonic", "time")
_TICK_SECONDS = 1e-7  # mlx-lm divides by the time between two readings that have no work between them


class Readings(float):
    """A number from the clock. Through arithmetic, it keeps the value that it has on each machine."""

    each: np.ndarray

    def __new__(cls, each: np.ndarray) -> "Readings":
        readings = super().__new__(cls, np.ravel(each)[0])  # a copy is first made from the float
        readings.each = each
        return readings


def _carry(operation: Callable[[Any, Any], Any]) -> None:
    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        operation(float(left), float(right))  # which raises as floats do
        return Readings(operation(getattr(left, "each", left), getattr(right, "each", right)))

    setattr(Readings, f"__{operation.__name__}__", apply)
    setattr(Readings, f"__r{operation.__name__}__", lambda right, left: apply(left, right))


for _operation in (operator.add, operator.sub, operator.mul, operator.truediv):
    _carry(_operation)


class Clock:
    """Python's clocks, except during replay(), and then only for the project's code."""

    def __init__(self) -> None:
        self._seconds: Any = None  # on each machine
        self._pace = 1

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Enter it before the project is imported, which may take the clocks by name."""
        stand_ins: dict[str, Callable[..., object]] = {"sleep": functools.partial(self._sleep, time.sleep)}
        for name in _CLOCKS:
            for suffix, scale in (("", 1), ("_ns", 1e9)):
                stand_ins[name + suffix] = self._reader(getattr(time, name + suffix), scale)
        with (
            mock.patch.multiple(time, **stand_ins),  # type: ignore[call-overload]
            mock.patch("timeit.default_timer", stand_ins["perf_counter"]),
        ):
            yield

    def _sleep(self, real: Callable[[float], None], seconds: float) -> None:
        """A loop that waits for a deadline must come to it."""
        real(seconds)
        if self._seconds is not None:
            self._seconds = self._seconds + seconds

    def _reader(self, real: Callable[[], float], scale: float) -> Callable[[], float]:
        @functools.wraps(real)
        def read(*_: object) -> float:  # as a class's attribute, it gets an instance
            if self._seconds is None or is_passed_over(sys._getframe(1).f_code.co_filename):
                return real()
            self._seconds = self._seconds + _TICK_SECONDS
            return Readings(np.append(self._seconds, SLOWLY * self._seconds[0]) * self._pace * scale)

        return read

    @contextlib.contextmanager
    def replay(
        self, evaluations: Sequence[LineWork], machines: Sequence[Weights], pace: int = 1
    ) -> Iterator[None]:
        """Advance by each evaluation of a counted call, as this call comes to it.

        A reading ends with SLOWLY times its first value, which shows whether a rate follows the clock.
        """
        remaining, queued = iter(evaluations), np.zeros(len(machines))

        def advance(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
            nonlocal queued
            if id(function) not in EVALUATING or threading.get_ident() in observing:
                return call(function, args, kwargs)
            work = next(remaining, evaluations[-1])
            seconds = np.array([weights.of_line(work) for weights in machines])
            # The newest work runs on until more follows it, or a wait empties the queue.
            if work.waits and not work.terms["overlapped"]:
                self._seconds, queued = self._seconds + queued + seconds, 0 * queued
            elif work.operations:
                self._seconds, queued = self._seconds + queued, seconds
            return call(function, args, kwargs)

        self._seconds, self._pace = np.zeros(len(machines)), pace
        try:
            with intercepted(advance):
                yield
        finally:
            self._seconds = None
