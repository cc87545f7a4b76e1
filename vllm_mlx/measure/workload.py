"""A function with its arguments, run so that all of its work lies between two readings of the clock."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from vllm_mlx.measure.arrays import (
    barren_parts,
    bound_state,
    captured,
    drain,
    find_arrays,
    pending_operations,
    reachable,
)

Clock = Callable[[], float]
# A closure can lead to a whole application; its own inputs are among the nearest objects.
_MAX_CAPTURED_OBJECTS = 20_000
_SMALL_STATE_OBJECTS = 50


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
        self._state: list[object] = []
        self._enclosed: list[object] = []  # evaluated like state, but what it gathers is a leak
        self._barren: dict[int, object] = {}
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
        return [one for one in self._within_reach() if type(one) is mx.array]

    def first_call(self) -> FirstCall:
        self.prepare_first()
        return self.run_first()

    def prepare_first(self) -> None:
        self._prepare(first=True)

    def run_first(self) -> FirstCall:
        start = self._clock()
        returned = self._fn(*self._args, **self._kwargs)
        output = drain(returned)
        paused = self._clock()
        outputs = find_arrays(output)
        self._enclosed = self._enclosed_with_pending_work()
        self.watch_state()
        arrays = self._arrays(output)
        operations = pending_operations(arrays)
        start += self._clock() - paused
        self._generates, self._lazy = output is not returned, operations > 0
        self._wait(arrays)
        seconds = self._clock() - start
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
        return self.run(calls) / calls

    def run(self, calls: int) -> float:
        return self._run_queued(calls) if self.pipelined else sum(self._run_one() for _ in range(calls))

    def inspect_call(self) -> tuple[int, float]:
        """One more call: the operations that it leaves to evaluate, and how long it takes to return."""
        self.prepare()
        start = self._clock()
        output = self._call()
        seconds = self._clock() - start
        arrays = self._arrays(output)
        pending = pending_operations(arrays)
        self._wait(arrays)
        return pending, seconds

    def watch_state(self) -> None:
        """Note where the arguments hold arrays, so that a call need not search all of a large object."""
        barren = barren_parts([self._passed(), self._enclosed])
        self._barren = barren if len(barren) > _SMALL_STATE_OBJECTS else {}
        self._state = [one for one in self._passed() if find_arrays(one, barren)]

    @property
    def arguments(self) -> dict[str, object]:
        return {str(position): one for position, one in enumerate(self._args)} | self._kwargs

    def state_bytes(self) -> int:
        return sum(one.nbytes for one in find_arrays(self._state))

    def synchronize(self) -> None:
        mx.synchronize()
        for stream in self._streams:
            mx.synchronize(stream)

    def _prepare(self, first: bool) -> None:
        given = self._setup() if self._setup else None
        if isinstance(given, tuple):
            # pytest-benchmark's setup functions return (args, kwargs).
            paired = len(given) == 2 and isinstance(given[0], tuple | list) and type(given[1]) is dict
            self._args, self._kwargs = (tuple(given[0]), given[1]) if paired else (given, self._kwargs)
        if first or self._setup:
            objects = self._within_reach()
            self._streams = [one for one in objects if type(one) is mx.Stream]
            mx.eval([one for one in objects if type(one) is mx.array], find_arrays(given))
            if self._state:
                self._state = self._passed()
            self.synchronize()
        if self._flush:
            self._flush()

    def _within_reach(self) -> list[object]:
        nearby = itertools.islice(reachable(captured(self._fn)), _MAX_CAPTURED_OBJECTS)
        return list({id(one): one for one in (*reachable(self._passed()), *nearby)}.values())

    def _passed(self) -> list[object]:
        return [*self._args, *self._kwargs.values(), *bound_state(self._fn)]

    def _call(self) -> object:
        output = self._fn(*self._args, **self._kwargs)
        return drain(output) if self._generates else output

    def _arrays(self, output: object) -> list[mx.array]:
        changing = self._state or self._enclosed
        return find_arrays([output, self._state, self._enclosed] if changing else output, self._barren)

    def _enclosed_with_pending_work(self) -> list[object]:
        def nearby_arrays(value: object) -> list[mx.array]:
            nearby = itertools.islice(reachable(value), _MAX_CAPTURED_OBJECTS)
            return [one for one in nearby if type(one) is mx.array]

        return [value for value in captured(self._fn) if pending_operations(nearby_arrays(value))]

    def _run_one(self) -> float:
        start = self._clock()
        output = self._call()
        if not self._lazy:  # the function may have queued work that it did not return
            self.synchronize()
        # The device is idle now, so our search for arrays is not the code's time.
        returned = self._clock()
        arrays = self._arrays(output)
        found = self._clock()
        mx.eval(arrays)
        return self._clock() - found + returned - start

    def _wait(self, arrays: list[mx.array]) -> None:
        mx.eval(arrays)
        if not self._lazy:
            self.synchronize()

    def _run_queued(self, calls: int) -> float:
        queue: deque[list[mx.array]] = deque()
        start = self._clock()
        for _ in range(calls):
            if len(queue) >= self.in_flight:
                mx.eval(queue.popleft())
            queue.append(self._arrays(self._call()))
            mx.async_eval(queue[-1])
        self._wait([one for arrays in queue for one in arrays])
        return self._clock() - start
