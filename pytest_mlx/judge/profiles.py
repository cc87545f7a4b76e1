"""A profile added up by line and by module."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pytest_mlx.counting.work import Site, Work
from pytest_mlx.profiling.profile import Profile, Stack

Key = TypeVar("Key")


class Total(NamedTuple):
    seconds: float  # of the parts that are long enough to time
    operations: int


class LineRate(NamedTuple):
    ceiling_share: float
    value: float
    unit: str  # "GB/s" or "GFLOP/s": the one that is nearer to its ceiling


class LineTime(NamedTuple):
    frame: Site
    role: str
    total: Total
    rate: LineRate | None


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


def _totals(profile: Profile, key: Callable[[Stack], Key]) -> dict[Key, Total]:
    totals: dict[Key, Total] = {}
    for stack in profile.stacks:
        seconds, operations = totals.get(key(stack), (0, 0))
        totals[key(stack)] = Total(seconds + (stack.seconds or 0), operations + stack.operations)
    return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))


def _rate(profile: Profile, work: Work | None, frame: Site, total: Total) -> LineRate | None:
    """Return a rate only if the operations that were timed are those that were counted."""
    counted = work.by_line.get(frame.key) if work else None
    if not (counted and total.seconds and counted.operations == total.operations):
        return None
    ceiling_gflops = profile.ceiling_gflops.get(counted.dtypes[0]) if counted.dtypes else None
    rates = []
    for amount, unit, ceiling in (
        (counted.bytes, "GB/s", profile.ceiling_bandwidth_gbs),
        (counted.flops, "GFLOP/s", ceiling_gflops),
    ):
        value = amount / total.seconds / 1e9
        if value and ceiling:
            rates.append(LineRate(value / ceiling, value, unit))
    return max(rates, default=None)
