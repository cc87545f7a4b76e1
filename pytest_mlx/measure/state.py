"""The work that a call leaves outside its result, as in a cache, an optimizer or a global.

The garbage collector tracks every array, so it can say which ones a call has made, whoever holds them.
An array that is updated in place is no new object: those are learned, and evaluated after every call.
"""

import contextlib
import copy
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from pytest_mlx.measure.graph import Listing, UnreadableError, pending_arrays
from pytest_mlx.measure.reach import arrays_among, find_arrays

WeakArrays = weakref.WeakValueDictionary[int, mx.array]  # by id
# Arrays that MLX has refused to evaluate. They stay pending, and are no work of a later call.
_refused = WeakArrays()
# Arrays that are not the running test's. They are part of a benchmark's memory only if its call reads them.
set_aside = WeakArrays()
imported = WeakArrays()  # those that were there before any test, and so are the same whichever tests run


@contextlib.contextmanager
def new_arrays() -> Iterator[tuple[list[mx.array], list[mx.array]]]:
    """Yield two lists for the arrays made inside: those still in use, and those that dead cycles held."""
    in_use: list[mx.array] = []
    in_cycles: list[mx.array] = []
    gc.freeze()  # the collector now passes over all older objects, however many there are
    try:
        yield in_use, in_cycles
        made: list[Any] = [*live_arrays(), object()]  # only we hold the last
        before = list(map(sys.getrefcount, made))
        gc.collect()
        after = list(map(sys.getrefcount, made))
        for array, had, has in zip(made, before, after, strict=True):
            if has > after[-1]:
                in_use.append(array)
            if has < had:
                in_cycles.append(array)
    finally:
        gc.unfreeze()


def live_arrays() -> list[mx.array]:
    keys = set(map(id, mx.random.state))  # type: ignore[call-overload]  # the next draw evaluates them
    return [one for one in arrays_among(gc.get_objects()) if id(one) not in keys]


def by_id(arrays: list[mx.array]) -> dict[int, mx.array]:
    return {id(one): one for one in arrays}


def evaluate(arrays: list[mx.array], output: object = None, wait: bool = True) -> list[mx.array]:
    """Return those that MLX took. One that leaked from mx.compile or a thread fails only in `output`."""
    start = mx.eval if wait else mx.async_eval
    try:
        start(*arrays)
    except (RuntimeError, ValueError):
        start(find_arrays(output))
        for array in arrays:
            try:
                start(array)
            except (RuntimeError, ValueError):
                _refused[id(array)] = array
        return [one for one in arrays if id(one) not in _refused]
    return arrays


class State:
    """What is known of one workload's state."""

    def __init__(self) -> None:
        self.exists = False
        self.is_updated_in_place = False
        self._watched = WeakArrays()
        self._foreign: list[mx.array] | None = None

    def watched(self) -> list[mx.array]:
        return list(self._watched.values())

    def watch(self, arrays: list[mx.array]) -> None:
        self._watched.update(by_id(arrays))

    def learn(self, returned: list[mx.array], inputs: list[mx.array], made: list[mx.array]) -> list[mx.array]:
        """Return the arrays that a call has left pending, in an order that is the same for every call."""
        older = [one for one in inputs if id(one) not in _refused]
        pending = pending_arrays(list(by_id(returned + older + made + self.watched()).values()))
        new, results = set(map(id, made)), set(map(id, returned))
        if updated := [one for one in pending if id(one) not in new]:
            self.is_updated_in_place = True
            self.watch(updated)
        # A result that holds older arrays, such as the whole model, is not worth searching after each call.
        self.exists |= not results.issuperset(map(id, pending)) or not results <= new
        return pending

    def begin(self) -> None:
        """Note what is pending already, such as another fixture's arrays. Copies keep today's values."""
        if self._foreign is None:
            gc.unfreeze()
            self._foreign = [copy.copy(one) for one in pending_arrays(live_arrays())]

    def missed(self) -> list[mx.array]:
        """Search the whole process. Return what has become pending since begin(), and watch it."""
        self.begin()
        if missed := self._newly_pending():
            missed.clear()
            gc.collect()  # slow, so only now: what nobody holds is no state
            missed = self._newly_pending()
        if missed:
            self.exists = True
            self.watch(missed)
        return missed

    def _newly_pending(self) -> list[mx.array]:
        foreign, live = self._foreign or [], live_arrays()
        try:
            listing = Listing([*live, *foreign])
        except UnreadableError:
            return []
        known = set(listing.roots[len(live) :])
        found = zip(live, listing.roots, listing.pending(), strict=False)
        return [array for array, name, pending in found if pending and name not in known]
