"""The figures that the page draws without scripts: changes against the base, costs and flame graphs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_mlx.counting.work import Site
from pytest_mlx.judge.work import cost_shares, weights_for
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report.formatting import duration, one_line, percent, signed_percent
from pytest_mlx.results.records import Result, Run

_MARGIN = 1.15
_TOLERANCES = 3  # the least that the axis spans either way, so that noise does not fill it
_LEAST_REACH = 0.01
_LEAST_RATIO = 1e-9
_NAMED_PARTS = 4
_COLORS = 8  # in page.css
_LEAST_WIDTH = 0.002
_STRONGEST_CHANGE = 0.5  # a box that has grown or shrunk by this much has the full colour


class Row(NamedTuple):
    """Places are percentages of the axis."""

    result: Result
    estimate: float
    interval: tuple[float, float]
    tolerance: tuple[float, float]
    runs_off: tuple[bool, bool]  # whether the interval leaves the axis at either end


class Plot(NamedTuple):
    rows: list[Row]  # the largest slowdown first
    ticks: list[str]  # evenly spaced, from end to end


def changes_plot(run: Run) -> Plot | None:
    changes = [(one, one.change) for one in run.results if one.against and one.change]
    if not changes:
        return None
    # The axis is logarithmic. It fits the estimates; an interval may run off its end.
    least = _TOLERANCES * _log(min(change.tolerance for _, change in changes))
    reach = max(least, _LEAST_REACH, *(_MARGIN * abs(_log(change.estimate)) for _, change in changes))

    def place(fraction: float) -> float:
        return round(50 + 50 * max(-1, min(1, _log(fraction) / reach)), 2)

    rows = [
        Row(
            result,
            place(change.estimate),
            (place(change.low), place(change.high)),
            (place(-change.tolerance), place(change.tolerance)),
            (_log(change.low) < -reach, _log(change.high) > reach),
        )
        for result, change in sorted(changes, key=lambda pair: -pair[1].estimate)
    ]
    return Plot(rows, [signed_percent(math.expm1(-reach)), "no change", signed_percent(math.expm1(reach))])


def _log(fraction: float) -> float:
    return math.log(max(1 + fraction, _LEAST_RATIO))


class Part(NamedTuple):
    name: str
    share: float
    color: int | None  # None for the rest


def cost_bars(run: Run) -> Iterator[tuple[Result, list[Part]]]:
    """Yield each of the user's counted benchmarks with the parts of its cost, if that is known.

    An operation has one color in all.
    """
    shares = {
        result.id: list(cost_shares(result.work, weights_for(result.device, run.hardware)).items())
        for result in run.results
        if result.kind is None and result.work and result.work.complete
    }
    uses = Counter(name for own in shares.values() for name, _ in own[:_NAMED_PARTS])
    colors = {name: rank % _COLORS for rank, (name, _) in enumerate(uses.most_common())}
    for result in run.results:
        own = shares.get(result.id, [])
        parts = [Part(name or "waiting", share, colors[name]) for name, share in own[:_NAMED_PARTS]]
        rest = sum(share for _, share in own[_NAMED_PARTS:])
        if rest:
            parts.append(Part("other", rest, None))
        if result.kind is None and result.work:
            yield result, parts


class Box(NamedTuple):
    depth: int
    left: float  # this and the next are shares of the graph's width
    width: float
    label: str
    title: str
    change: float  # from -1 to 1; 0 unless there is a base


class _Flame:
    """A line and all that it calls."""

    def __init__(self, frame: Site | None) -> None:
        self.frame = frame
        self.own = [0.0, 0.0]  # in the profile and in its base: seconds, or operations where nothing is timed
        self.children: dict[tuple[str, str], _Flame] = {}

    def total(self, side: int) -> float:
        return self.own[side] + sum(child.total(side) for child in self.children.values())

    def width(self) -> float:
        """Return the larger of the two sides' amounts, so that a line that is gone still shows."""
        return max(self.own) + sum(child.width() for child in self.children.values())


def flame_boxes(*sides: Profile) -> list[Box]:
    """Return a box for each line, under the line that called it. A second profile is the base."""
    counts = any(side.dispatch_bound for side in sides)
    show: Callable[[float], str] = "{:,.0f} operations".format if counts else duration
    root = _Flame(None)
    for number, side in enumerate(sides):
        for stack in side.stacks:
            node = root
            for index in stack.frames:
                # A line is known by its text, so one that has moved stays itself.
                frame = side.frames[index]
                node = node.children.setdefault((frame.function, frame.source), _Flame(frame))
            node.own[number] += stack.operations if counts else stack.seconds or 0
    whole = root.width()

    def boxes(node: _Flame, depth: int, left: float) -> Iterator[Box]:
        now, before, frame = node.total(0), node.total(1), node.frame
        name, label = "all lines", f"all lines: {show(now)}"
        if frame:
            name = f"{frame.key}, in {frame.function}: {frame.source}"
            label = f"{frame.function}:{frame.line}  {frame.source}"
        note, change = percent(now / whole), 0.0
        if len(sides) > 1:
            note, change = f"was {show(before)}", (now - before) / max(now, before) / _STRONGEST_CHANGE
        title = f"{show(now)} ({note}) at {name}"
        yield Box(
            depth, left, node.width() / whole, one_line(label), one_line(title), max(-1, min(1, change))
        )
        for child in sorted(node.children.values(), key=_Flame.width, reverse=True):
            width = child.width() / whole
            if width >= _LEAST_WIDTH:
                yield from boxes(child, depth + 1, left)
                left += width

    return list(boxes(root, 0, 0)) if whole else []
