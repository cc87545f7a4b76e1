"""Which source lines and Python functions account for a difference between two versions."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from pytest_mlx.counting.work import FLOAT_BITS, LineWork, Work
from pytest_mlx.profiling.profile import FunctionTime

MOST_NAMED = 3
_LEAST_SHARE = 0.1  # of the growth of all lines
_LEAST_GROWTH = 0.2  # of a function: a share of the slowdown, and of its own time, which is noisy
_SIMILAR_TEXT = 0.6
NO_WORK = LineWork("", "")


class LineChange(NamedTuple):
    key: str  # "path:line"; in the old version only if the line is gone
    before: LineWork  # NO_WORK for a new line
    after: LineWork  # NO_WORK for a line that is gone


class Growth(NamedTuple):
    change: LineChange
    amount: float


def coverage(work: Work) -> float:
    """Return the share of the call's operations that have a line."""
    return _operations(work) / work.operations if work.operations else 1


def match_lines(before: Work, after: Work) -> list[LineChange]:
    """Pair each line with its old self, wherever that stood. Empty if either count has no lines."""
    if not (coverage(before) and coverage(after)):
        return []
    # Two versions' lines may cover different parts of a call, so each is scaled up to its whole. If the
    # parts are alike, a difference in the rest of the call is none of these lines' doing.
    alike = _operations(before) == _operations(after)
    old = _scaled(before, 1 / coverage(before))
    new = _scaled(after, 1 / coverage(before if alike else after))
    changes = []
    identities: list[Callable[[str, LineWork], Hashable]] = [
        lambda key, line: (_function(key, line), line.source, _figures(line)),
        lambda key, line: (_function(key, line), line.source),
        lambda _, line: (line.source, _figures(line)),  # moved to another function or file
        lambda _, line: _figures(line),  # reworded
    ]
    for identity in identities:
        waiting = defaultdict[Hashable, list[str]](list)
        for key, line in old.items():
            waiting[identity(key, line)].append(key)
        for key, line in list(new.items()):
            if twins := waiting[identity(key, line)]:
                changes.append(LineChange(key, old.pop(twins.pop(0)), new.pop(key)))
    for _, key, twin in sorted(_edits(old, new), reverse=True):
        if key in new and twin in old:
            changes.append(LineChange(key, old.pop(twin), new.pop(key)))
    changes += [LineChange(key, NO_WORK, line) for key, line in new.items()]
    return changes + [LineChange(key, line, NO_WORK) for key, line in old.items()]


def largest_growth(changes: Sequence[LineChange], measure: Callable[[LineWork], float]) -> list[Growth]:
    """Return the few lines whose `measure` grew most. A backward pass follows the lines that it mirrors."""
    grown = [Growth(change, measure(change.after) - measure(change.before)) for change in changes]
    least = _LEAST_SHARE * sum(max(0, growth.amount) for growth in grown if not growth.change.after.backward)
    grown.sort(key=lambda growth: -growth.amount)
    named = [growth for growth in grown if growth.amount > 0 and growth.amount >= least] or grown[:1]
    named.sort(key=lambda growth: growth.change.after.backward)
    return [growth for growth in named[:MOST_NAMED] if growth.amount > 0]


def first_promoted(changes: Sequence[LineChange]) -> LineChange | None:
    """Return the first line to hand on a wider floating type, if some old line now does so."""
    widened = [
        change
        for change in changes
        if change.before.result_dtype and _bits(change.after) > _bits(change.before)
    ]
    dtypes = {change.after.result_dtype for change in widened}
    new = [change for change in changes if change.before is NO_WORK and change.after.result_dtype in dtypes]
    return min([*widened, *new], key=lambda change: change.after.result_order, default=None)


def slower_functions(
    before: Sequence[FunctionTime], after: Sequence[FunctionTime], slowdown_seconds: float
) -> list[tuple[FunctionTime, float]]:
    """Return the functions whose own time grew by a good part of the slowdown, each with its old time."""
    old = {function.function: function.seconds for function in before}  # for one that has changed files
    old_here = {(function.path, function.function): function.seconds for function in before}
    pairs = [(now, old_here.get((now.path, now.function), old.get(now.function, 0.0))) for now in after]
    pairs.sort(key=lambda pair: pair[1] - pair[0].seconds)
    grown = [
        (now, was) for now, was in pairs if now.seconds - was > _LEAST_GROWTH * max(slowdown_seconds, was)
    ]
    return grown[:MOST_NAMED]


def _operations(work: Work) -> int:
    return sum(line.operations for line in work.by_line.values())


def _scaled(work: Work, scale: float) -> dict[str, LineWork]:
    return {
        key: line._replace(
            **{
                name: round(getattr(line, name) * scale) for name in ("operations", "flops", "bytes", "waits")
            },
            kinds={kind: round(calls * scale) for kind, calls in line.kinds.items()},
        )
        for key, line in work.by_line.items()
    }


def _edits(old: dict[str, LineWork], new: dict[str, LineWork]) -> list[tuple[float, str, str]]:
    """Return the similarity and the keys of each new and old line that may be one line, edited."""
    pairs = [
        (difflib.SequenceMatcher(None, line.source, twin.source).ratio(), key, twin_key)
        for key, line in new.items()
        for twin_key, twin in old.items()
        if _function(key, line) == _function(twin_key, twin) or line.source == twin.source
    ]
    return [pair for pair in pairs if pair[0] >= _SIMILAR_TEXT]


def _function(key: str, line: LineWork) -> tuple[str, str]:
    return key.rpartition(":")[0], line.function


def _figures(line: LineWork) -> Hashable:
    return line.operations, line.flops, line.bytes, line.waits, line.dtypes, frozenset(line.kinds.items())


def _bits(line: LineWork) -> int:
    return FLOAT_BITS.get(line.result_dtype, 0)
