"""A function with its arguments, run so that all of its work lies between two readings of the clock."""

import functools
import gc
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import mlx.core as mx

from pytest_mlx.measure.generators import Loop, complete, drain, is_async, paused_loop_among
from pytest_mlx.measure.graph import dtype_name, pending_operations
from pytest_mlx.measure.reach import Reach, find_arrays, streams_among
from pytest_mlx.measure.state import State, by_id, evaluate, new_arrays, set_aside

# Seconds. Unlike time.perf_counter, it runs on in a test that freezes time.
now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC_RAW)
_GARBAGE_BYTES = 64 * 2**20


class RateError(ValueError):
    """A function of the option `rates` gave no rate."""


@dataclass(frozen=True)
class FirstCall:
    output: Any
    seconds: float
    operations: int  # those still unevaluated when the function returned
    arrays: int  # in the output
    dtype: str | None  # of the largest array in the output


class Call(NamedTuple):
    """A call that has returned, and whose result is not evaluated yet."""

    output: Any
    arrays: list[mx.array]  # to evaluate: its result and its state
    seconds: float
    in_cycles: Sequence[mx.array] = ()  # what it would hold until the garbage collector runs


class Workload:
    """The one way to call the user's function. Call first_call(), then time_round() any number of times."""

    def __init__(
        self,
        fn: Callable[..., object],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        setup: Callable[[], object] | None = None,
        flush: Callable[[], None] | None = None,
        pipelined: bool = False,
        clock: Callable[[], float] = now,
    ) -> None:
        self._fn, self._args, self._kwargs = fn, tuple(args), dict(kwargs or {})
        self.setup, self._flush, self._clock = setup, flush, clock
        self._state = State()
        self.streams: list[Any] = []  # that the function may use, beside the default one
        self.loop: Loop | None = None  # an async fixture's, whose tasks the function may wait for
        self._lazy = False
        self._generates: bool | None = None  # the first call shows
        self._collected_at_bytes = 0
        self.pipelined = pipelined
        self.rates: Mapping[str, Callable[[Any], object]] = {}  # each reads a rate from a call's output
        self.in_flight = 2  # the least that keeps a device busy
        self.long = False  # by its count, never by the clock: it gets fewer calls for its memory
        self.input_bytes = 0
        self.counted_peaks: list[int] = []  # of two calls by the graph, if that is another device's
        # Of the last call that was counted: its size in operations, how often it took each kind of step,
        # the indices of the evaluations that its sample left out, and the work of each evaluation.
        self.size = 0
        self.steps = Counter[Hashable]()
        self.unsampled: set[int] = set()
        self.evaluations: list[Any] = []
        self.check_room: Callable[[int], None] = lambda nbytes: None
        self.on_round: Callable[[str], None] = lambda stage: None
        self.call_seconds = 0.0  # in the last round
        self.rate_seconds: dict[str, float] = {}  # likewise: one over each rate

    @property
    def batchable(self) -> bool:
        return not (self.setup or self._flush)

    @property
    def has_state(self) -> bool:
        return self._state.exists

    @property
    def arguments(self) -> dict[str, object]:
        return {str(position): one for position, one in enumerate(self._args)} | self._kwargs

    def reach(self) -> Reach:
        return Reach(self.passed())

    def first_call(self) -> FirstCall:
        self.prepare_first()
        return self.run_first()

    def prepare_first(self) -> None:
        self._prepare(first=True)

    def run_first(self, call: Call | None = None) -> FirstCall:
        """Make the first call, unless lazy_call() has, and evaluate it."""
        output, arrays, seconds, _ = call or self.lazy_call()
        outputs, operations = find_arrays(output), pending_operations(arrays)
        self._lazy = operations > 0
        set_aside.update(by_id(outputs))  # the test holds them only because it is measured
        seconds += self._evaluate(arrays, output) + self._wait_for_the_rest()
        self.rate_seconds = {name: 1 / float(rate) for name, rate in self.read_rates(output).items()}
        largest = max(outputs, key=lambda one: one.nbytes, default=None)
        dtype = None if largest is None else dtype_name(largest.dtype)
        return FirstCall(output, seconds, operations, len(outputs), dtype)

    def prepare(self, stage: str = "timing") -> None:
        """Do the untimed part of a round. `stage` says what the round is for."""
        self.on_round(stage)
        self._state.begin()
        if self._state.exists and mx.get_active_memory() > self._collected_at_bytes + _GARBAGE_BYTES:
            gc.collect()  # new_arrays() keeps the collector from its own full passes
            self._collected_at_bytes = mx.get_active_memory()
        if not self.batchable:
            self._prepare(first=False)

    def time_round(self, calls: int) -> float:
        """Return the seconds per call."""
        self.prepare()
        self.run(calls)
        return self.call_seconds

    def run(self, calls: int) -> float:
        """Return the seconds for all the calls."""
        seconds = self._run_queued(calls) if self.pipelined else self._run_each(calls)
        seconds += self._wait_for_the_rest()
        self.call_seconds = seconds / calls
        return seconds

    def watch_state(self) -> bool:
        """Evaluate what calls have left pending, and from now on after each. Return whether there was any."""
        missed = self._state.missed()
        evaluate(missed)
        return bool(missed)

    def synchronize(self) -> None:
        mx.synchronize()
        for stream in self.streams:
            mx.synchronize(stream)

    def _prepare(self, first: bool) -> None:
        made = self._run_setup(self.setup) if self.setup else []
        if first or self.setup:
            reach = self.reach()
            self.loop = paused_loop_among(reach.objects)
            if first:
                self.streams = streams_among(reach.objects)
                self.input_bytes = sum(one.nbytes for one in reach.arrays())
                self._collected_at_bytes = mx.get_active_memory()
            evaluate(reach.arrays() + made)
            self.synchronize()
        if self._flush:
            self._flush()

    def _run_setup(self, setup: Callable[[], object]) -> list[mx.array]:
        """Return the arrays that it made."""
        with new_arrays() as (made, _):
            given = setup()
            if is_async(given):
                given = complete(given, paused_loop_among(Reach([given]).objects))[0]
        if isinstance(given, tuple):
            # pytest-benchmark's setup functions return (args, kwargs).
            paired = len(given) == 2 and isinstance(given[0], tuple | list) and type(given[1]) is dict
            self._args, self._kwargs = (tuple(given[0]), given[1]) if paired else (given, self._kwargs)
        if self._state.is_updated_in_place:
            self._state.watch(made)
        return made

    def passed(self) -> list[object]:
        return [*self._args, *self._kwargs.values(), self._fn]

    def invoke(self) -> tuple[Any, float]:
        start = self._clock()
        output = self._fn(*self._args, **self._kwargs)
        seconds = self._clock() - start
        while type(output) is not mx.array and is_async(output):
            output, awaited = complete(output, self.loop, self._clock)
            seconds += awaited
        if self._generates is not False:
            start = self._clock()
            returned, output = output, drain(output, self.loop)
            seconds += self._clock() - start
            self._generates = self._generates or output is not returned
        return output, seconds

    def call(self) -> Call:
        """Make a call as the timing does. Finding the arrays is not timed."""
        if not self._state.exists:
            output, seconds = self.invoke()
            return Call(output, find_arrays(output), seconds)
        with new_arrays() as (made, _):
            output, seconds = self.invoke()
        return Call(output, made + self._state.watched(), seconds)

    def lazy_call(self) -> Call:
        """Make a call and search for all that it leaves pending, which is always in the same order."""
        with new_arrays() as (made, in_cycles):
            output, seconds = self.invoke()
        pending = self._state.learn(find_arrays(output), self.reach().arrays(), made)
        return Call(output, pending, seconds, in_cycles)

    def _evaluate(self, arrays: list[mx.array], output: object) -> float:
        if not arrays:
            return 0.0
        start = self._clock()
        evaluate(arrays, output)
        return self._clock() - start

    def read_rates(self, output: object) -> dict[str, Any]:
        rates = {}
        for name, read in self.rates.items():
            rate: Any = read(output)
            rate = rate.item() if isinstance(rate, mx.array) and rate.size == 1 else rate
            if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
                raise RateError(f"rates: {name!r} must give a number above 0, and gave {rate!r:.40}")
            rates[name] = rate
        return rates

    def _wait_for_the_rest(self) -> float:
        """Return the seconds until work has ended that the function queued itself and did not return.

        Synchronizing costs something even when nothing is queued, on Metal a whole submission. A second,
        idle one tells how much, and that part is not the function's.
        """
        if self._lazy:
            return 0.0
        start = self._clock()
        self.synchronize()
        ended = self._clock()
        self.synchronize()
        waited, idle = ended - start, self._clock() - ended
        return waited - idle if waited > 2 * idle else 0.0

    def _run_each(self, calls: int) -> float:
        seconds, self.rate_seconds = 0.0, dict.fromkeys(self.rates, 0.0)
        for _ in range(calls):
            output, arrays, building, _ = self.call()
            seconds += building + self._evaluate(arrays, output)
            for name, rate in self.read_rates(output).items():
                self.rate_seconds[name] += 1 / float(rate) / calls
            del output, arrays  # or the next call would need room beside them
        return seconds

    def _run_queued(self, calls: int) -> float:
        queue: deque[list[mx.array]] = deque()
        start = self._clock()
        for _ in range(calls):
            if len(queue) >= self.in_flight:
                mx.eval(queue.popleft())
            output, arrays, _, _ = self.call()
            queue.append(evaluate(arrays, output, wait=False))
            del output, arrays
        mx.eval(list(queue))
        return self._clock() - start
