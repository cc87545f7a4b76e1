"""A profile added up by line and by module, as the sentences and tables that the reports show."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from pytest_mlx.counting.work import METAL, OperationWork, Site, Work
from pytest_mlx.judge.lines import NO_WORK
from pytest_mlx.profiling.profile import Profile, Stack
from pytest_mlx.report.formatting import Rate, duration, one_line, percent, size
from pytest_mlx.results.records import Result

Key = TypeVar("Key")
ROWS = 20  # of a table in full
_LEAST_SHARE = 0.01  # of the call or of the peak, for a row
_TEXTS = ("type", "line", "source", "module", "function")  # the other columns hold figures


class Table(NamedTuple):
    title: str
    figures: dict[str, list[str]]  # the cells under each heading
    texts: dict[str, list[str]]


@dataclass(order=True)
class Total:
    seconds: float = 0.0  # of the stacks that are long enough to time
    operations: int = 0
    backward_seconds: float = 0.0
    is_estimate: bool = False  # whether some of its time is a share by counted cost

    def add(self, stack: Stack) -> None:
        self.seconds += stack.seconds or 0
        self.operations += stack.operations
        if stack.role == "backward":
            self.backward_seconds += stack.seconds or 0
        self.is_estimate |= stack.counted is not None

    def time(self) -> str:
        return "~" * self.is_estimate + duration(self.seconds)


class LineTime(NamedTuple):
    frame: Site
    total: Total
    dtypes: tuple[str, ...]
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
    if profile.is_estimate:
        sentences = [
            f"A call takes {duration(profile.seconds)} (estimated), which its lines share by counted cost."
        ]
    elif profile.dispatch_bound:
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
        if any(len(stack.parts) > 1 for stack in profile.stacks):
            sentences.append(
                "A compiled function or a backward pass is timed whole, and divided among its lines "
                "by their counted cost: those times are marked ~."
            )
    if profile.undivided:
        sentences.append(
            "A compiled function or a backward pass stays whole, on the line that calls it, "
            f"because {one_line(profile.undivided)}."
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
            elif any(cells):
                figures[heading] = cells
        if shown:
            yield Table(title, figures, texts)


def _rows(result: Result) -> dict[str, list[dict[str, str]]]:
    """Return the rows under each title, the most telling first."""
    profile, counted = result.profile, result.work.by_line if result.work else {}
    assert profile is not None

    def times(total: Total) -> dict[str, str]:
        backward = percent(total.backward_seconds / total.seconds) if total.backward_seconds else ""
        return {"time": total.time(), "of call": _share(total.seconds, profile), "backward": backward}

    def amounts(total: Total) -> dict[str, str]:
        return {"operations": f"{total.operations:,}"} if profile.dispatch_bound else times(total)

    def largest(field: str) -> list[tuple[str, int]]:
        figures = Counter({key: getattr(line, field) for key, line in counted.items()})
        least = _LEAST_SHARE * figures.total()
        return [(key, figure) for key, figure in figures.most_common() if figure > least]

    lines = []
    for frame, total, dtypes, rate, share in by_line(profile, result.work):
        row = amounts(total) | {"type": ", ".join(dtypes), "line": frame.key, "source": frame.source}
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
            times(Total(one.seconds)) | {"function": one.function, "line": f"{one.path}:{one.line}"}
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


def divided_stacks(profile: Profile) -> Iterator[Stack]:
    """Yield the stacks, but for one that has parts, those. They share its time by their counted cost."""

    def cost(work: OperationWork) -> float:
        weights = METAL
        if gbs := profile.ceiling_bandwidth_gbs:
            gflops = _ceiling_gflops(profile, work.dtypes) or math.inf
            weights = weights._replace(bytes_per_second=gbs * 1e9, flops_per_second=gflops * 1e9)
        return weights.of_operation(work)

    for stack in profile.stacks:
        costs = [cost(part.counted) for part in stack.parts if part.counted]
        if not any(costs):
            yield stack
            continue
        # The parts are counted over the whole call, of which the stack may cover only the start.
        scale = stack.operations / (sum(part.operations for part in stack.parts) or 1)
        for part, own in zip(stack.parts, costs, strict=False):
            yield replace(
                part,
                seconds=(stack.seconds or 0) * own / sum(costs),
                operations=round(scale * part.operations),
                counted=part.counted if len(costs) > 1 else None,  # a sole part's time is no estimate
            )


def by_line(profile: Profile, work: Work | None) -> list[LineTime]:
    """Return the lines, the slowest first; those without a time follow, by their operations."""
    lines = []
    for frame, total in _totals(profile, lambda stack: profile.frames[stack.frames[-1]]).items():
        rate, share = None, 0.0
        counted = work.by_line.get(frame.key, NO_WORK) if work else NO_WORK
        # There is a rate only if the operations that were timed are those that were counted.
        if total.seconds and counted.operations == total.operations and not total.is_estimate:
            for amount, unit, ceiling in (
                (counted.bytes, "GB/s", profile.ceiling_bandwidth_gbs),
                (counted.flops, "GFLOP/s", _ceiling_gflops(profile, counted.dtypes)),
            ):
                value = amount / total.seconds / 1e9
                if ceiling and value / ceiling > share:
                    rate, share = Rate(value, unit, estimated=True), value / ceiling
        lines.append(LineTime(frame, total, counted.dtypes, rate, share))
    return lines


def _ceiling_gflops(profile: Profile, dtypes: tuple[str, ...]) -> float | None:
    return profile.ceiling_gflops.get(dtypes[0]) if dtypes else None


def by_module(profile: Profile) -> dict[str, Total]:
    """Return each nn.Module's own work, without that of the modules it calls."""
    return {module: total for module, total in _totals(profile, lambda stack: stack.module).items() if module}


def _totals(profile: Profile, key: Callable[[Stack], Key]) -> dict[Key, Total]:
    totals = defaultdict[Key, Total](Total)
    for stack in divided_stacks(profile):
        totals[key(stack)].add(stack)
    return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))
