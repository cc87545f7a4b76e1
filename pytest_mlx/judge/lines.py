"""Which source lines and Python functions account for a difference between two versions."""

import difflib
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from pytest_mlx.counting.work import FLOAT_BITS, LineWork, Work
from pytest_mlx.judge.work import Weights
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Cause, Change, Finding

MOST_NAMED = 3
_LEAST_SHARE = 0.1  # of the growth of all lines
_LEAST_GROWTH = 0.2  # of a function: a share of the slowdown, and of its own time, which is noisy
_SIMILAR_TEXT = 0.6
NO_WORK = LineWork("", "")

Lines = dict[str, LineWork]
Identity = Callable[[str, LineWork], Hashable]


class LineChange(NamedTuple):
    key: str  # "path:line"; in the old version only if the line is gone
    before: LineWork  # NO_WORK for a new line
    after: LineWork  # NO_WORK for a line that is gone

    @property
    def is_steady(self) -> bool:
        return _figures(self.before) == _figures(self.after)

    def cause(self, kind: str, size: float = 0.0) -> Cause:
        path, _, number = self.key.rpartition(":")
        before, after = (None if line is NO_WORK else line for line in (self.before, self.after))
        line = after or self.before
        return Cause(
            kind,
            path,
            int(number) if number.isdecimal() else 0,
            line.function,
            source=line.source,
            size=size,
            before=before,
            after=after,
        )


def work_causes(finding: Finding, weights: Weights) -> tuple[Cause, ...]:
    """Return the lines that have added most work; or, if there is less, that have saved most."""
    if finding.counts is None or finding.counts[0].does_as(finding.counts[1]):
        return ()
    changes = match_lines(*finding.counts)
    if finding.status == "unknown":  # as after a wait inside a gradient, which ends the count
        waiting = [line for line in changes if line.after.waits and not line.before.waits]
        return tuple(line.cause("wait") for line in waiting[:MOST_NAMED])

    weights = weights.for_counts(*finding.counts)
    cost_of, total = weights.of_line, weights.of_work(finding.counts[0])
    sign = -1 if finding.status == "less" else 1
    growths = largest_growth(changes, lambda line: sign * cost_of(line))
    causes = [line.cause("work", sign * amount / total) for line, amount in growths]
    if sign > 0 and (promoted := first_promoted(changes)):
        first = promoted.cause("promotion")
        causes = [first, *(one for one in causes if (one.path, one.line) != (first.path, first.line))]
    return tuple(causes[:MOST_NAMED])


def memory_causes(now: Sequence[Measurement], base: Sequence[Measurement], metric: str) -> tuple[Cause, ...]:
    """Return the lines whose arrays hold more at the peak of a call, or after it."""
    after, before = (next((one.work for one in side if one.work), Work()) for side in (now, base))
    changes = match_lines(before, after)
    kind, figure = ("memory", "peak_bytes") if metric == "peak_memory" else ("retained", "retained_bytes")
    growths = largest_growth(changes, attrgetter(figure))
    if metric == "leak" and not growths:  # what leaks outlived the call before too, as its output
        growths = largest_growth([one._replace(before=NO_WORK) for one in changes], attrgetter(figure))[:1]
    return tuple(line.cause(kind, amount) for line, amount in growths)


def python_causes(
    now: Sequence[Measurement], base: Sequence[Measurement], change: Change
) -> tuple[Cause, ...]:
    """Return the Python functions whose own time grew by a good part of the slowdown."""
    after, before = ([one.functions for one in side if one.functions is not None] for side in (now, base))
    if not (after and before):
        return ()
    old = {function.function: function.seconds for function in before[-1]}  # for one that has changed files
    old_here = {(function.path, function.function): function.seconds for function in before[-1]}
    slowdown = change.baseline_seconds * change.estimate
    causes = []
    for path, line, function, seconds in after[-1]:
        was = old_here.get((path, function), old.get(function, 0.0))
        if seconds - was > _LEAST_GROWTH * max(slowdown, was):
            causes.append(Cause("python", path, line, function, size=seconds - was, base_seconds=was))
    return tuple(sorted(causes, key=lambda cause: -cause.size)[:MOST_NAMED])


def match_lines(before: Work, after: Work) -> list[LineChange]:
    """Pair each line with its old self, wherever that stood. Empty if a count with work has no lines."""
    if any(work.operations and not work.by_line for work in (before, after)):
        return []
    old, new = _by_place(before.by_line), _by_place(after.by_line)
    identities: list[Identity] = [
        lambda key, line: (_function(key, line), line.source, _figures(line)),
        lambda key, line: (_function(key, line), line.source),
        lambda _, line: (line.source, _figures(line)),  # moved to another function or file
        lambda _, line: _figures(line),  # reworded
    ]
    changes = []
    for identity in identities:
        while pairs := _in_order(old, new, identity):
            changes += [LineChange(key, old.pop(twin), new.pop(key)) for key, twin in pairs]
    for _, key, twin in sorted(_edits(old, new), reverse=True):
        if key in new and twin in old:
            changes.append(LineChange(key, old.pop(twin), new.pop(key)))
    changes += [LineChange(key, NO_WORK, line) for key, line in new.items()]
    return changes + [LineChange(key, line, NO_WORK) for key, line in old.items()]


def largest_growth(
    changes: Sequence[LineChange], measure: Callable[[LineWork], float]
) -> list[tuple[LineChange, float]]:
    """Return the few lines whose `measure` grew most. A backward pass follows the lines that it mirrors."""
    grown = [(change, measure(change.after) - measure(change.before)) for change in changes]
    grown = sorted((pair for pair in grown if pair[1] > 0), key=lambda pair: -pair[1])
    least = _LEAST_SHARE * sum(amount for change, amount in grown if not change.after.backward)
    named = [pair for pair in grown if pair[1] >= least] or grown[:1]
    return sorted(named, key=lambda pair: pair[0].after.backward)[:MOST_NAMED]


def first_promoted(changes: Sequence[LineChange]) -> LineChange | None:
    """Return the first line to hand on a wider floating type, if some old line now does so."""
    widened = [one for one in changes if one.before.result_dtype and _bits(one.after) > _bits(one.before)]
    dtypes = {change.after.result_dtype for change in widened}
    new = [change for change in changes if change.before is NO_WORK and change.after.result_dtype in dtypes]
    return min([*widened, *new], key=lambda change: change.after.result_order, default=None)


def _by_place(lines: Lines) -> Lines:
    return {key: lines[key] for key in sorted(lines, key=lambda key: (key.rpartition(":")[0], len(key), key))}


def _in_order(old: Lines, new: Lines, identity: Identity) -> list[tuple[str, str]]:
    """Return the keys of the lines that a diff would pair: of twins, the one among its old neighbours."""
    before, after = ([identity(key, line) for key, line in side.items()] for side in (old, new))
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    old_keys, new_keys = list(old), list(new)
    return [(new_keys[one.b + step], old_keys[one.a + step]) for one in blocks for step in range(one.size)]


def _edits(old: Lines, new: Lines) -> list[tuple[float, str, str]]:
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
