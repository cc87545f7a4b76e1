"""The own time of each Python function in a call, by cProfile, apart from the time inside MLX."""

import contextlib
import cProfile
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from pytest_mlx.counting.lines import is_ours, is_passed_over, site_at
from pytest_mlx.measure.intercept import ORIGINALS, intercepted, observed, observing
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.stopping import rounded
from pytest_mlx.measure.workload import Workload, now
from pytest_mlx.profiling.profile import FunctionTime

T = TypeVar("T")
_MOST_CALLS = 7
_SECONDS = 0.2
_LISTED = 12
_LEAST_SHARE = 0.005  # of the function's time, for one that is listed


class HostTime(NamedTuple):
    """Seconds of one call under cProfile, which adds a little to each function call."""

    functions: tuple[FunctionTime, ...] | None  # the slowest first; None if another profiler is running
    python_seconds: float
    building_seconds: float


class EvaluationClock:
    """An observer that adds up the time during which any thread is inside an evaluation."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock, self._inside, self._start = threading.Lock(), 0, 0.0

    @contextlib.contextmanager
    def __call__(self, arrays: list[mx.array], waits: bool) -> Iterator[None]:
        with self._lock:
            if not self._inside:
                self._start = now()
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self.seconds += now() - self._start


def repeated(
    measure: Callable[[Workload], T], workload: Workload, least: int, seconds: float = _SECONDS
) -> list[T]:
    """Measure `least` calls, and a few more within `seconds`. Noise only adds time, so the least counts."""
    found, deadline = list[T](), now() + seconds
    while len(found) < least or (len(found) < _MOST_CALLS and now() < deadline):
        workload.prepare("profiling")
        found.append(measure(workload))
        workload.synchronize()
    return found


def slowest_functions(workload: Workload, least_calls: int = 2) -> tuple[FunctionTime, ...] | None:
    return profile_functions(workload, least_calls).functions


def profile_functions(workload: Workload, least_calls: int = 2) -> HostTime:
    """Take each figure's least over a few calls."""
    monitoring = getattr(sys, "monitoring", None)
    if sys.getprofile() or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        return HostTime(None, 0.0, 0.0)
    owns, builds, evaluations = zip(*repeated(_profile_call, workload, least_calls), strict=True)
    least = {code: min(own[code] for own in owns) for code in owns[0]}
    by_name: dict[tuple[str, str], FunctionTime] = {}
    for code in sorted(least, key=lambda code: len(code.co_qualname)):  # a function before its comprehensions
        path, line, name, _ = site_at(code.co_filename, code.co_firstlineno, code.co_qualname)
        known = by_name.get((path, name), FunctionTime(path, line, name, 0.0))
        by_name[path, name] = known._replace(seconds=rounded(known.seconds + least[code]))
    python, building = sum(least.values()), min(builds)
    slowest = sorted(by_name.values(), key=lambda function: -function.seconds)[:_LISTED]
    floor = _LEAST_SHARE * (python + building + min(evaluations))
    return HostTime(tuple(function for function in slowest if function.seconds > floor), python, building)


def _profile_call(workload: Workload) -> tuple[dict[CodeType, float], float, float]:
    """Return the own seconds of the user's functions, those of building, and those of evaluating."""
    profiler, clock = cProfile.Profile(), EvaluationClock()
    with intercepted(_sort_call), observed(clock):
        profiler.enable(builtins=False)  # their time is their callers' own
        try:
            call = workload.call()
        finally:
            profiler.disable()
    evaluate(call.arrays, call.output)
    entries: list[Any] = profiler.getstats()
    building = sum(entry.inlinetime for entry in entries if entry.code is _build.__code__)
    return _own_seconds(entries), building, clock.seconds


def _sort_call(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if threading.get_ident() in observing:
        return call(function, args, kwargs)
    return _build(function, args, kwargs)


def _build(function: Any, args: Any, kwargs: Any) -> Any:
    """cProfile does not see MLX's functions, so their time is this one's own."""
    return ORIGINALS[type(function)](function, *args, **kwargs)


def _own_seconds(entries: list[Any]) -> dict[CodeType, float]:
    """Charge the Python of MLX and of the standard library to its callers, by their share of its time."""
    callers = defaultdict[CodeType, dict[CodeType, float]](dict)
    for entry in entries:
        for callee in entry.calls or ():
            callers[callee.code][entry.code] = callee.totaltime
    own = defaultdict[CodeType, float](float)

    def charge(code: CodeType, seconds: float, through: frozenset[CodeType]) -> None:
        if is_ours(code.co_filename):
            return
        is_generated = code.co_filename == "<string>"  # as a named tuple's constructor is
        is_users = not (is_generated or is_passed_over(code.co_filename))
        # The benchmark's own function has no caller to charge, even if it is one of mlx.nn's.
        if is_users or Workload.invoke.__code__ in callers[code]:
            own[code] += seconds
        elif seconds > 1e-7:
            shares = {caller: spent for caller, spent in callers[code].items() if caller not in through}
            for caller, spent in shares.items():
                charge(caller, seconds * spent / (sum(shares.values()) or 1), through | {caller})

    for entry in entries:
        charge(entry.code, entry.inlinetime, frozenset({entry.code}))
    return own
