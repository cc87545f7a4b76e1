"""A profile added up by line and by module, as the sentences and tables that the reports show."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from pytest_mlx.counting.work import Site, Work
from pytest_mlx.profiling.profile import Profile, Stack
from pytest_mlx.report.formatting import Rate, duration, one_line, percent, size
from pytest_mlx.results.records import Result

Key = TypeVar("Key")
ROWS = 20  # of a table in full
_ROLES = {"compiled": " (compiled call)", "backward": " (backward pass)"}
_LEAST_SHARE = 0.01  # of the call or of the peak, for a row
_TEXTS = ("line", "source", "module", "function")  # the other columns hold figures


class Table(NamedTuple):
    title: str
    figures: dict[str, list[str]]  # the cells under each heading
    texts: dict[str, list[str]]


class Total(NamedTuple):
    seconds: float  # of the parts that are long enough to time
    operations: int


class LineTime(NamedTuple):
    frame: Site
    role: str
    total: Total
    rate: Rate | None  # in GB/s or GFLOP/s, whichever is nearer to its ceiling
    ceiling_share: float


def describe_profile(profile: Profile) -> list[str]:
    """Say how the call's time divides, and how far the lines can be trusted."""
    host = {"Python": profile.python_seconds, "building graphs": profile.building_seconds}
    if not all(host.values()):  # cProfile could not tell them apart
        host = {" and ".join(host): sum(host.values())}
    parts = host | {"evaluating on the device": profile.evaluating_seconds}
    shares = (f"{name} {duration(seconds)} ({_share(seconds, profile)})" for name, seconds in parts.items())
    sentences = [f"One call takes {duration(profile.seconds)}: {', '.join(shares)}."]
    if profile.covered < 1:
        sentences.append(f"The lines cover the first {percent(profile.covered)} of its operations.")
    if profile.dispatch_bound:
        sentences.append(
            "It is bound by dispatch: its operations are too short to time, so lines are ranked by count."
        )
    elif profile.stacks:
        total = timed_seconds(profile)
        sentences.append(f"The lines add up to {duration(total)}, {_share(total, profile)} of the call.")
        if profile.untimed_seconds >= _LEAST_SHARE * profile.seconds:
            sentences.append(
                f"Of that, {duration(profile.untimed_seconds)} is in lines too short to time singly."
            )
    return sentences


def profile_tables(result: Result, rows: int) -> Iterator[Table]:
    """Yield each table that has anything to show, with its top rows."""
    for title, found in _rows(result).items():
        shown = found[:rows]
        figures, texts = {}, {}
        for heading in dict.fromkeys(heading for row in shown for heading in row):
            cells = [one_line(row.get(heading, "")) for row in shown]
            if heading in _TEXTS:
                texts[heading] = cells
            else:
                figures[heading] = cells
        if shown:
            yield Table(title, figures, texts)


def _rows(result: Result) -> dict[str, list[dict[str, str]]]:
    """Return the rows under each title, the most telling first."""
    profile, counted = result.profile, result.work.by_line if result.work else {}
    assert profile is not None

    def times(seconds: float) -> dict[str, str]:
        return {"time": duration(seconds), "of call": _share(seconds, profile)}

    def amounts(total: Total) -> dict[str, str]:
        return {"operations": f"{total.operations:,}"} if profile.dispatch_bound else times(total.seconds)

    def largest(field: str) -> list[tuple[str, int]]:
        figures = Counter({key: getattr(line, field) for key, line in counted.items()})
        least = _LEAST_SHARE * figures.total()
        return [(key, figure) for key, figure in figures.most_common() if figure > least]

    lines = []
    for frame, role, total, rate, share in by_line(profile, result.work):
        row = amounts(total) | {"line": frame.key + _ROLES.get(role, ""), "source": frame.source}
        if rate:
            row |= {"rate": str(rate), "of ceiling": percent(share)}
        if total.seconds or profile.dispatch_bound:
            lines.append(row)
    unread = (profile.frames[index] for index in profile.unread_state)
    return {
        "the device, by line": lines,
        "the device, by module": [
            amounts(total) | {"module": name}
            for name, total in by_module(profile).items()
            if total.seconds or profile.dispatch_bound
        ],
        "Python, by function": [
            times(one.seconds) | {"function": one.function, "line": f"{one.path}:{one.line}"}
            for one in profile.functions
            if one.seconds >= _LEAST_SHARE * profile.seconds
        ],
        "memory at the peak, estimated": [
            {"held": size(held), "line": key, "source": counted[key].source}
            for key, held in largest("peak_bytes")
        ],
        "waits for the device": [
            {"waits": f"{waits:,}", "line": key, "source": counted[key].source}
            for key, waits in largest("waits")
        ],
        "state that no output reads: unless evaluated, its graph grows with each call": [
            {"line": frame.key, "source": frame.source} for frame in unread
        ],
    }


def _share(seconds: float, profile: Profile) -> str:
    return percent(seconds / profile.seconds if profile.seconds else 0)


def timed_seconds(profile: Profile) -> float:
    """Return what all the lines add up to."""
    return sum(stack.seconds or 0 for stack in profile.stacks) + profile.untimed_seconds


def by_line(profile: Profile, work: Work | None) -> list[LineTime]:
    """Return the lines, the slowest first; those without a time follow, by their operations."""
    lines = []
    totals = _totals(profile, lambda stack: (profile.frames[stack.frames[-1]], stack.role))
    for (frame, role), total in totals.items():
        rate, share = None, 0.0
        counted = work.by_line.get(frame.key) if work else None
        # There is a rate only if the operations that were timed are those that were counted.
        if counted and total.seconds and counted.operations == total.operations and role != "compiled":
            ceiling_gflops = profile.ceiling_gflops.get(counted.dtypes[0]) if counted.dtypes else None
            for amount, unit, ceiling in (
                (counted.bytes, "GB/s", profile.ceiling_bandwidth_gbs),
                (counted.flops, "GFLOP/s", ceiling_gflops),
            ):
                value = amount / total.seconds / 1e9
                if ceiling and value / ceiling > share:
                    rate, share = Rate(value, unit, estimated=True), value / ceiling
        lines.append(LineTime(frame, role, total, rate, share))
    return lines


def by_module(profile: Profile) -> dict[str, Total]:
    """Return each nn.Module's own work, without that of the modules it calls."""
    return {module: total for module, total in _totals(profile, lambda stack: stack.module).items() if module}


def _totals(profile: Profile, key: Callable[[Stack], Key]) -> dict[Key, Total]:
    totals: dict[Key, Total] = {}
    for stack in profile.stacks:
        seconds, operations = totals.get(key(stack), (0, 0))
        totals[key(stack)] = Total(seconds + (stack.seconds or 0), operations + stack.operations)
    return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))
