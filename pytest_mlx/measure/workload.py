"""A function with its arguments, run so that all of its work lies between two readings of the clock."""

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from pytest_mlx.measure.arrays import MAX_GENERATED_ITEMS, drain, find_arrays, pending_operations
from pytest_mlx.measure.closures import bound_state
from pytest_mlx.measure.event_loop import complete, is_async
from pytest_mlx.measure.state import ChangingState, Search

Clock = Callable[[], float]
_SECONDS_BETWEEN_SEARCHES = 20  # for each second that one takes
_NEAREST_OBJECTS = 50


@dataclass(frozen=True)
class FirstCall:
    output: Any
    seconds: float
    operations: int  # those still unevaluated when the function returned
    arrays: int  # in the output
    dtype: str | None  # of the largest array in the output


class Workload:
    """Call first_call(), then time_round() any number of times."""

    def __init__(
        self,
        fn: Callable[..., object],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        setup: Callable[[], object] | None = None,
        flush: Callable[[], None] | None = None,
        pipelined: bool = False,
        clock: Clock = time.perf_counter,
    ) -> None:
        self._fn, self._args, self._kwargs = fn, tuple(args), dict(kwargs or {})
        self._setup, self._flush, self._clock = setup, flush, clock
        self._state = ChangingState()
        self._next_search = 0.0
        # A function may return its model, most of which it has not changed.
        self._holders = weakref.WeakValueDictionary[int, object]()
        self._streams: list[mx.Stream] = []
        self._lazy = self._generates = False
        self.pipelined = pipelined
        self.in_flight = 2  # the least that keeps a device busy

    @property
    def batchable(self) -> bool:
        return not (self._setup or self._flush)

    @property
    def has_setup(self) -> bool:
        return self._setup is not None

    def inputs(self) -> list[mx.array]:
        return self.search().arrays()

    def search(self) -> Search:
        return Search(self._passed(), self._fn)

    def first_call(self) -> FirstCall:
        self.prepare_first()
        return self.run_first()

    def prepare_first(self) -> None:
        self._prepare(first=True)

    def run_first(self) -> FirstCall:
        returned, seconds = self._call()
        start = self._clock()
        output = drain(returned)
        seconds += self._clock() - start
        self._learn_state()
        outputs, arrays = find_arrays(output), self._arrays(output)
        operations = pending_operations(arrays)
        self._generates, self._lazy = output is not returned, operations > 0
        seconds += self._evaluate(arrays) + self._wait_for_the_rest()
        largest = max(outputs, key=lambda one: one.nbytes, default=None)
        dtype = None if largest is None else str(largest.dtype).rpartition(".")[2]
        return FirstCall(output, seconds, operations, len(outputs), dtype)

    def prepare(self) -> None:
        """The untimed part of a round."""
        if not self.batchable:
            self._prepare(first=False)

    def time_round(self, calls: int) -> float:
        """Seconds per call."""
        self.prepare()
        seconds = self.run(calls)
        if time.perf_counter() >= self._next_search:
            seconds += self.watch_state()
        return seconds / calls

    def run(self, calls: int) -> float:
        """Seconds for all the calls."""
        seconds = self._run_queued(calls) if self.pipelined else sum(self._run_one() for _ in range(calls))
        return seconds + self._wait_for_the_rest()

    def lazy_call(self) -> list[mx.array]:
        """Call the function, and return the arrays that a timed call would evaluate next."""
        return self._arrays(self._call()[0])

    def watch_state(self) -> float:
        """Evaluate changed state that was missed, and from now on after each call. Returns the seconds."""
        return self._evaluate(self._learn_state())

    @property
    def arguments(self) -> dict[str, object]:
        return {str(position): one for position, one in enumerate(self._args)} | self._kwargs

    def state_bytes(self) -> int:
        return sum(one.nbytes for one in find_arrays(self._passed()))

    def synchronize(self) -> None:
        mx.synchronize()
        for stream in self._streams:
            mx.synchronize(stream)

    def _prepare(self, first: bool) -> None:
        given = self._setup() if self._setup else None
        if is_async(given):
            given = drain(given)
        if isinstance(given, tuple):
            # pytest-benchmark's setup functions return (args, kwargs).
            paired = len(given) == 2 and isinstance(given[0], tuple | list) and type(given[1]) is dict
            self._args, self._kwargs = (tuple(given[0]), given[1]) if paired else (given, self._kwargs)
        if first or self._setup:
            search = self.search()
            self._streams = [one for one in search.objects if type(one) is mx.Stream]
            mx.eval(search.arrays(), find_arrays(given))
            self.synchronize()
        if self._flush:
            self._flush()

    def _learn_state(self) -> list[mx.array]:
        start = time.perf_counter()
        search = self.search()
        pending = self._state.learn(search)
        self._holders.clear()
        for one in search.objects[:_NEAREST_OBJECTS]:
            with contextlib.suppress(TypeError):  # it has no weak references
                if type(one) is not mx.array:
                    self._holders[id(one)] = one
        now = time.perf_counter()
        self._next_search = now + _SECONDS_BETWEEN_SEARCHES * (now - start)
        return pending

    def _passed(self) -> list[object]:
        return [*self._args, *self._kwargs.values(), *bound_state(self._fn)]

    def _call(self) -> tuple[Any, float]:
        start = self._clock()
        output = self._fn(*self._args, **self._kwargs)
        seconds = self._clock() - start
        if type(output) is not mx.array and is_async(output):
            output, awaited = complete(output, MAX_GENERATED_ITEMS, self._clock)
            seconds += awaited
        if self._generates:
            start = self._clock()
            output = drain(output)
            seconds += self._clock() - start
        return output, seconds

    def _arrays(self, output: object) -> list[mx.array]:
        returned = find_arrays(output, self._holders)
        return returned + self._state.arrays(self._passed(), self._fn) if self._state else returned

    def _evaluate(self, arrays: list[mx.array]) -> float:
        if not arrays:
            return 0.0
        start = self._clock()
        mx.eval(*arrays)
        return self._clock() - start

    def _run_one(self) -> float:
        output, seconds = self._call()
        return seconds + self._evaluate(self._arrays(output))  # our search for arrays is not the code's time

    def _wait_for_the_rest(self) -> float:
        """The seconds until work has ended that the function queued itself and did not return.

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

    def _run_queued(self, calls: int) -> float:
        queue: deque[list[mx.array]] = deque()
        start = self._clock()
        for _ in range(calls):
            if len(queue) >= self.in_flight:
                mx.eval(queue.popleft())
            queue.append(self.lazy_call())
            mx.async_eval(queue[-1])
        mx.eval(list(queue))
        return self._clock() - start
