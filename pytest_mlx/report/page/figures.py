"""The figures that the page draws without scripts: changes against the base, costs and flame graphs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.counting.work import LineWork, Site, Work
from pytest_mlx.judge.lines import NO_WORK, match_lines
from pytest_mlx.judge.work import cost_shares, weights_for
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report.formatting import counted, one_line, percent, signed_percent
from pytest_mlx.report.profile_text import Total, divided_stacks
from pytest_mlx.results.records import Result, Run

_MARGIN = 1.15
_TOLERANCES = 3  # the least that the axis spans either way, so that noise does not fill it
_LEAST_REACH = 0.01
_LEAST_RATIO = 1e-9
_NAMED_PARTS = 4
_COLORS = 8  # in page.css
_LEAST_WIDTH = 0.002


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
    details: str
    change: str  # "more" or "less" for a line that the count names; else empty


Path = tuple[Site, ...]  # a line, after those that called it


def flame_boxes(result: Result) -> list[Box]:
    """Return a box for each line, after the line that called it.

    Two sides are profiled one after the other, so their times are no evidence of a change. Counts are.
    """
    profile, base = result.profile, result.against and result.against.profile
    assert profile is not None
    totals, before = _path_totals(profile, {}), {}
    if base and base.stacks and base.dispatch_bound == profile.dispatch_bound:
        # A side measures no ceilings of its own.
        base = replace(profile, frames=base.frames, stacks=base.stacks)
        before = _path_totals(base, _matching_frames(base, profile))
    named = (cause for finding in result.findings if finding.metric == "work" for cause in finding.causes)
    causes = {(cause.path, cause.line, cause.source): cause for cause in named}

    def share(side: dict[Path, Total], path: Path) -> float:
        part, whole = (
            one.operations if profile.dispatch_bound else one.seconds for one in (side[path], side[()])
        )
        return part / whole if whole else 0.0

    def boxes(path: Path, left: float) -> Iterator[Box]:
        total, width, change = totals[path], share(totals, path), ""
        amount = counted(total.operations, "operation") if profile.dispatch_bound else total.time()
        label, details = f"all lines: {amount}", [f"{amount}, {percent(width)} of all lines"]
        if path:
            file, line, function, source = path[-1]
            if before:
                details[0] += f"; in the base, {percent(share(before, path)) if path in before else 'none'}"
            if cause := causes.get((file, line, source)):
                details.append(f"Counted: {cause.amount}")
                change = "less" if cause.size < 0 else "more"
            label, details = f"{line}: {source}", [f"{file}:{line}, in {function}", source, *details]
        yield Box(len(path), left, width, one_line(label), "\n".join(map(one_line, details)), change)
        for child in sorted(children[path], key=totals.__getitem__, reverse=True):
            if share(totals, child) >= _LEAST_WIDTH:
                yield from boxes(child, left)
                left += share(totals, child)

    children = defaultdict[Path, list[Path]](list)
    for path in filter(None, totals):
        children[path[:-1]].append(path)
    return list(boxes((), 0)) if share(totals, ()) else []


def _path_totals(profile: Profile, renamed: dict[Site, Site]) -> dict[Path, Total]:
    """Return the total of each line with all that it calls. Its gradient counts as a line that it calls."""
    totals = defaultdict[Path, Total](Total)
    for stack in divided_stacks(profile):
        path = [renamed.get(profile.frames[index], profile.frames[index]) for index in stack.frames]
        if stack.role == "backward":
            path.append(path[-1]._replace(source="backward pass"))
        for depth in range(len(path) + 1):
            totals[tuple(path[:depth])].add(stack)
    return totals


def _matching_frames(base: Profile, profile: Profile) -> dict[Site, Site]:
    """Pair the lines as the gate does, so that one which has moved or been edited stays itself."""
    works, sites = [], {}
    for side in (base, profile):
        lines, stacks = {}, list(divided_stacks(side))
        for index, site in enumerate(side.frames):
            # Lines of unlike text are one only if they are in one function, and have as many operations.
            operations = sum(stack.operations for stack in stacks if index in stack.frames)
            lines[site.key] = line = LineWork(site.function, site.source, kinds={site.function: operations})
            sites[id(line)] = site
        works.append(Work(by_line=lines))
    pairs = (one for one in match_lines(*works) if NO_WORK not in (one.before, one.after))
    return {sites[id(one.before)]: sites[id(one.after)] for one in pairs}
