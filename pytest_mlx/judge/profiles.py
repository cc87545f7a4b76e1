"""A profile added up by line, by module and as a tree of calls, and set against another."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pytest_mlx.counting.work import Site, Work
from pytest_mlx.profiling.profile import Profile, Stack

Key = TypeVar("Key", bound=Hashable)


class Total(NamedTuple):
    seconds: float  # of the parts that are long enough to time
    operations: int


class LineRate(NamedTuple):
    value: float
    unit: str  # "GB/s" or "GFLOP/s": the one that is nearer to its ceiling
    ceiling_share: float


class LineTime(NamedTuple):
    frame: Site
    role: str
    total: Total
    rate: LineRate | None


@dataclass
class Flame:
    """A line and all that it calls. Amounts are seconds, or operations where nothing is timed."""

    frame: Site | None  # None for the root
    amount: float = 0.0
    base_amount: float = 0.0  # on the other side of a paired run
    children: dict[Hashable, "Flame"] = field(default_factory=dict)


def timed_seconds(profile: Profile) -> float:
    """Return what all the lines add up to."""
    return sum(stack.seconds or 0 for stack in profile.stacks) + profile.untimed_seconds


def by_line(profile: Profile, work: Work | None) -> list[LineTime]:
    """Return the lines, the slowest first; those without a time follow, by their operations."""
    totals = _totals(profile, lambda stack: (profile.frames[stack.frames[-1]], stack.role))
    return [
        LineTime(frame, role, total, _rate(profile, work, frame, total) if role != "compiled" else None)
        for (frame, role), total in totals.items()
    ]


def by_module(profile: Profile) -> dict[str, Total]:
    """Return each nn.Module's own work, without that of the modules it calls."""
    return {module: total for module, total in _totals(profile, lambda stack: stack.module).items() if module}


def flame(profile: Profile, base: Profile | None = None) -> Flame:
    """Return the tree of calls. A line is known by its text, so one that has moved stays itself."""
    root = Flame(None)
    for side, attribute in ((profile, "amount"), (base, "base_amount")):
        for stack in side.stacks if side else ():
            assert side is not None
            amount = stack.operations if counts_operations(profile, base) else stack.seconds or 0
            path = [root]
            for frame in (side.frames[index] for index in stack.frames):
                path.append(path[-1].children.setdefault((frame.function, frame.source), Flame(frame)))
            for node in path:
                setattr(node, attribute, getattr(node, attribute) + amount)
    return root


def counts_operations(*profiles: Profile | None) -> bool:
    return any(profile and profile.dispatch_bound for profile in profiles)


def _totals(profile: Profile, key: Callable[[Stack], Key]) -> dict[Key, Total]:
    totals = defaultdict[Key, Total](lambda: Total(0.0, 0))
    for stack in profile.stacks:
        seconds, operations = totals[key(stack)]
        totals[key(stack)] = Total(seconds + (stack.seconds or 0), operations + stack.operations)
    return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))


def _rate(profile: Profile, work: Work | None, frame: Site, total: Total) -> LineRate | None:
    """Return a rate only if the operations that were timed are those that were counted."""
    counted = work.by_line.get(frame.key) if work else None
    if not (counted and total.seconds and counted.operations == total.operations):
        return None
    ceiling_gflops = profile.ceiling_gflops.get(counted.dtypes[0]) if counted.dtypes else None
    figures = (
        (counted.bytes, "GB/s", profile.ceiling_bandwidth_gbs),
        (counted.flops, "GFLOP/s", ceiling_gflops),
    )
    rates = [
        LineRate(amount / total.seconds / 1e9, unit, amount / total.seconds / 1e9 / ceiling)
        for amount, unit, ceiling in figures
        if amount and ceiling
    ]
    return max(rates, key=lambda rate: rate.ceiling_share, default=None)
