"""The state that a function changes in place, which has to be evaluated with what it returns.

A model can hold thousands of arrays that a call leaves alone, and searching or evaluating them takes far
longer than a small call. So a full search is made only now and then. It notes the path to each array that
is not computed yet, and after a call only those paths are followed.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from pytest_mlx.measure.arrays import PLAIN, Reader, find_arrays, parts_of, pending_arrays
from pytest_mlx.measure.closures import NamedMembers, captured_by

# A closure can lead to a whole application; its own state is among the nearest objects.
_MAX_CAPTURED_OBJECTS = 200_000
_Step = tuple[Reader, Any]


class Search:
    """Everything that a call can reach, the nearest first. Drop it soon: it keeps replaced arrays alive."""

    def __init__(self, passed: list[object], fn: object) -> None:
        self.root = passed, fn
        self.objects: list[object] = []
        self._origins: dict[int, tuple[object, Reader, Any]] = {}
        self._visit([self.root], captures=False)
        self._visit(list(self.objects), captures=True)

    def arrays(self) -> list[mx.array]:
        return [one for one in self.objects if issubclass(type(one), mx.array)]  # type: ignore[misc]

    def path_to(self, one: object) -> list[_Step]:
        steps = []
        while one is not self.root:
            one, read, key = self._origins[id(one)]
            steps.append((read, key))
        return steps[::-1]

    def _visit(self, start: list[object], captures: bool) -> None:
        queue, known = deque(filter(callable, start) if captures else start), len(self.objects)
        members = NamedMembers(start)
        while queue and not (captures and len(self.objects) - known > _MAX_CAPTURED_OBJECTS):
            one = queue.popleft()
            captured = (captured_by(one), members.added_by(one)) if captures else ()
            for read, parts in itertools.chain(parts_of(one), *captured):
                for key, part in list(parts):  # another thread may change a dict
                    if type(part) not in PLAIN and id(part) not in self._origins:
                        self._origins[id(part)] = one, read, key
                        self.objects.append(part)
                        if type(part) is not mx.array:
                            queue.append(part)


@dataclass
class _Place:
    """Where changed arrays were found: in the value here, or further down."""

    below: dict[_Step, "_Place"] = field(default_factory=dict)
    whole: bool = False
    length: int | None = None  # of a list or dict, after the last call


class ChangingState:
    def __init__(self) -> None:
        self._top = _Place()

    def learn(self, search: Search) -> list[mx.array]:
        """Note where the search found arrays that are not computed yet, and return them."""
        pending = pending_arrays(search.arrays())
        for array in pending:
            place, value = self._top, search.root
            for step in search.path_to(array):
                place.length = _length(value)
                place, value = place.below.setdefault(step, _Place()), _read(value, step)
            place.whole = True
        return pending

    def arrays(self, passed: list[object], fn: object) -> list[mx.array]:
        """What those places hold now, and what has been added to a list or dict on the way to them."""
        found: list[object] = []
        places: list[tuple[_Place, Any]] = [(self._top, (passed, fn))]
        for place, value in places:
            if place.whole:
                found.append(value)
                continue
            before, place.length = place.length, _length(value)
            if before is not None and place.length not in (None, before):
                # After a reset the last item is new too.
                added = max(1, (place.length or 0) - before)
                items = dict.values(value) if isinstance(value, dict) else value
                found += itertools.islice(reversed(items), added)
            places += [(below, _read(value, step)) for step, below in place.below.items()]
        return find_arrays(found)

    def __bool__(self) -> bool:
        return bool(self._top.below)


def _length(value: Any) -> int | None:
    if issubclass(type(value), dict):
        return dict.__len__(value)
    return len(value) if issubclass(type(value), list | deque) else None


def _read(holder: Any, step: _Step) -> Any:
    try:
        value = step[0](holder, step[1])
    except (LookupError, AttributeError, TypeError):
        return None
    if value is None and step[0] is dict.get and step[1] not in holder:
        return next(reversed(dict.values(holder)), None)  # a bounded cache, whose keys change
    return value
