"""Sweeps: the cases of one parametrized test, or the benchmarks of one group, set side by side."""

import math
import re
from bisect import insort
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pytest_mlx.report import summary
from pytest_mlx.report.formatting import Columns, Rate, one_line, rates, significant, time_unit
from pytest_mlx.results.records import Result

Figures = dict[str, list[Rate | None]]  # under each heading, every result's figure in one unit
Lines = dict[str, list[tuple[float, str, int]]]  # each point's number, label and row, by that number


class Sweep(NamedTuple):
    title: str
    results: list[Result]

    def parameters(self) -> Columns:
        """The columns that tell the results apart."""
        names = dict.fromkeys(name for result in self.results for name in result.parameters)
        columns = [("test", [(one.test or one.id).split("::", 1)[-1] for one in self.results])]
        columns += [(name, [one.parameters.get(name, "") for one in self.results]) for name in names]
        varying = {name: cells for name, cells in columns if len(set(cells)) > 1}
        if len(set(zip(*varying.values(), strict=True))) < len(self.results):
            varying["id"] = [one.id.removeprefix(one.test or "") for one in self.results]
        return {one_line(name): list(map(one_line, cells)) for name, cells in varying.items()}

    def figures(self, time: str = "Time", ratio: str = "Ratio") -> Columns:
        """The times, each over the shortest of them, and the most telling rate."""
        # A test that failed its own assertions may be fast because it is wrong.
        credible = list(filter(summary.is_credible, self.results)) or self.results
        columns = _first_column(time_figures(self.results, time))
        if shortest := min((one.seconds for one in credible if one.seconds), default=None):
            times = (one.seconds for one in self.results)
            columns[ratio] = [f"{significant(one / shortest)}x" if one else "" for one in times]
        return columns | _first_column(rate_figures(self.results))

    def table(self) -> Columns:
        """The figures, and then the other columns of any table of results."""
        usual = summary.table(self.results)
        return self.figures() | {name: cells for name, cells in usual.items() if name not in ("Time", "Rate")}

    def scaling(self) -> tuple[str, Lines] | None:
        """Return the numeric parameter that has the most values, and a line for each case of the others."""
        columns = self.parameters()
        numeric = [name for name, cells in columns.items() if _is_numeric(cells)]
        if not numeric:
            return None
        across = max(numeric, key=lambda name: len(set(columns[name])))
        lines: Lines = {}
        for row, label in enumerate(columns.pop(across)):
            others = [(name, cells[row]) for name, cells in columns.items() if cells[row]]
            name = ", ".join(f"{name}={text}" if text[0].isdigit() else text for name, text in others)
            if label and summary.is_credible(self.results[row]):
                insort(lines.setdefault(name, []), (_number(label), label, row))
        return (across, lines) if any(len(points) > 1 for points in lines.values()) else None


def split_sweeps(results: Sequence[Result]) -> tuple[list[Result], list[Sweep]]:
    """Return the user's benchmarks that stand alone, and the sweeps."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.kind is None:
            groups.setdefault(result.group or result.test or result.id, []).append(result)
    alone = [members[0] for members in groups.values() if len(members) == 1]
    return alone, [Sweep(one_line(key), members) for key, members in groups.items() if len(members) > 1]


def time_figures(results: Collection[Result], heading: str = "time") -> Figures:
    """Return the times per call, if there are any. A rate's row has none."""
    times = [None if one.rate_of else one.seconds for one in results]
    if not any(times):
        return {}
    unit, scale = time_unit(min(filter(None, times)))
    return {f"{heading} ({unit})": [Rate(one / scale, unit) if one else None for one in times]}


def rate_figures(results: Collection[Result]) -> Figures:
    """Return the rates by unit, beginning with the one that is the most telling for most of the results."""
    figures: Figures = {}
    votes = Counter[str]()
    for row, result in enumerate(results):
        for rank, rate in enumerate(rates(result)):
            column = figures.setdefault(rate.unit, [None] * len(results))
            column[row] = column[row] or rate
            votes[rate.unit] += rank == 0
    return {unit: figures[unit] for unit, _ in votes.most_common()}


def _first_column(figures: Figures) -> Columns:
    return {name: [one.number() if one else "" for one in figures[name]] for name in list(figures)[:1]}


def _is_numeric(labels: list[str]) -> bool:
    distinct = set(filter(None, labels))
    return len(set(filter(math.isfinite, map(_number, distinct)))) == len(distinct) > 1


def _number(label: str) -> float:
    """A shape such as 64x128 stands for its number of elements. NaN for other text."""
    try:
        return math.prod(map(float, label.split("x") if re.fullmatch(r"\d+(x\d+)+", label) else [label]))
    except ValueError:
        return math.nan
