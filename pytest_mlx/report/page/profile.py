"""A profile's flame graph, as boxes that profile.html places."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_mlx.judge.profiles import Flame, counts_operations, flame
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report.formatting import duration, one_line, percent

_LEAST_WIDTH = 0.002
_STRONGEST_CHANGE = 0.5  # a box that has grown or shrunk by this much has the full colour


class Box(NamedTuple):
    depth: int
    left: float  # this and the next are shares of the graph's width
    width: float
    label: str
    title: str
    change: float  # from -1 to 1; 0 unless there is a base


def flame_boxes(profile: Profile, base: Profile | None = None) -> list[Box]:
    """Return a box for each line, under the line that called it.

    Against a base, a box is as wide as the larger of its two amounts, so a line that is gone still shows.
    """
    root = flame(profile, base)
    show: Callable[[float], str] = (
        "{:,.0f} operations".format if counts_operations(profile, base) else duration
    )
    total = _width(root)

    def boxes(node: Flame, depth: int, left: float) -> Iterator[Box]:
        width, frame = _width(node) / total, node.frame
        name = f"{frame.key}, in {frame.function}: {frame.source}" if frame else "all lines"
        amount = f"was {show(node.base_amount)}" if base else percent(node.amount / root.amount)
        change = (node.amount - node.base_amount) / max(node.amount, node.base_amount) if base else 0
        label = f"{frame.function}:{frame.line}  {frame.source}" if frame else f"{name}: {show(node.amount)}"
        title = f"{show(node.amount)} ({amount}) at {name}"
        yield Box(
            depth, left, width, one_line(label), one_line(title), max(-1, min(1, change / _STRONGEST_CHANGE))
        )
        for child in sorted(node.children.values(), key=_width, reverse=True):
            if _width(child) / total >= _LEAST_WIDTH:
                yield from boxes(child, depth + 1, left)
                left += _width(child) / total

    return list(boxes(root, 0, 0.0)) if total else []


def _width(node: Flame) -> float:
    children = node.children.values()
    own = node.amount - sum(child.amount for child in children)
    base_own = node.base_amount - sum(child.base_amount for child in children)
    return max(own, base_own, 0) + sum(map(_width, children))
