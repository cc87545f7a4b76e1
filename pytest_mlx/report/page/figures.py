"""The figures that the page draws without scripts: changes against the base, costs and flame graphs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.counting.work import LineWork, Site, Work
from pytest_mlx.judge.lines import NO_WORK, match_lines
from pytest_mlx.judge.work import cost_shares, weights_for
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.report.formatting import counted, one_line, percent
from pytest_mlx.report.profile_text import Total, divided_stacks
from pytest_mlx.results.records import DIFFERENT, Result, Run

_MARGIN = 1.15
_TOLERANCES = 3  # the least that the axis spans either way, so that noise does not fill it
_LEAST_REACH = 0.01
_LEAST_RATIO = 1e-9
_NAMED_PARTS = 4
_COLORS = 8  # in page.css
_LEAST_WIDTH = 0.002


class ChangesPlot:
    """Each time against the base. The axis is logarithmic and fits the estimates, not their intervals."""

    def __init__(self, run: Run) -> None:
        rows = [(one, one.change) for one in run.results if one.against and one.change]
        self.rows = sorted(rows, key=lambda row: -row[1].estimate)
        least = _TOLERANCES * _log(min((change.tolerance for _, change in rows), default=0))
        self._reach = max(least, _LEAST_REACH, *(_MARGIN * abs(_log(change.estimate)) for _, change in rows))
        self.ends = math.expm1(-self._reach), math.expm1(self._reach)

    def place(self, fraction: float) -> float:
        """Return a percentage of the axis."""
        return round(50 + 50 * max(-1, min(1, _log(fraction) / self._reach)), 2)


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
    colors: dict[str | None, int] = {}
    for result in run.results:
        if result.kind or not result.work:
            continue
        shares = cost_shares(result.work, weights_for(result.device, run.hardware))
        parts = [
            Part(name or "waiting", shares.pop(name), colors.setdefault(name, len(colors) % _COLORS))
            for name in list(shares)[:_NAMED_PARTS]
        ]
        if rest := sum(shares.values()):
            parts.append(Part("other", rest, None))
        yield result, parts if result.work.complete else []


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
                if cause.size >= 0:
                    change = "more"
                elif result.output_verdict not in DIFFERENT:  # or else less work is no good news
                    change = "less"
            label, details = f"{line}: {source}", [f"{file}:{line}, in {function}", source, *details]
        yield Box(len(path), left, width, one_line(label), "\n".join(map(one_line, details)), change)
        children = (child for child in totals if child and child[:-1] == path)
        for child in sorted(children, key=totals.__getitem__, reverse=True):
            if share(totals, child) >= _LEAST_WIDTH:
                yield from boxes(child, left)
                left += share(totals, child)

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
