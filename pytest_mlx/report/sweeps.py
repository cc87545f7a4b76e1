"""Sweeps: the cases of one parametrized test, or the benchmarks of one group, set side by side."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_mlx.report import summary
from pytest_mlx.report.formatting import one_line, rates, significant, time_unit
from pytest_mlx.results.records import Result


class Line(NamedTuple):
    name: str  # the values of the other parameters
    points: list[tuple[float, str, Result]]  # the number, its label and the result, by that number


class Sweep(NamedTuple):
    title: str
    results: list[Result]

    def parameters(self) -> dict[str, list[str]]:
        """The columns that tell the results apart."""
        names = dict.fromkeys(name for result in self.results for name in result.parameters)
        columns = [("test", [(one.test or one.id).split("::", 1)[-1] for one in self.results])]
        columns += [(name, [one.parameters.get(name, "") for one in self.results]) for name in names]
        varying = {name: cells for name, cells in columns if len(set(cells)) > 1}
        if len(set(zip(*varying.values(), strict=True))) < len(self.results):
            varying["id"] = [one.id.removeprefix(one.test or "") for one in self.results]
        return {one_line(name): list(map(one_line, cells)) for name, cells in varying.items()}

    def figures(self, time: str = "Time", ratio: str = "Ratio") -> dict[str, list[str]]:
        """Times in one unit, each over the shortest of them, and rates in one unit."""
        # A test that failed its own assertions may be fast because it is wrong.
        credible = list(filter(summary.is_credible, self.results)) or self.results
        columns = {}
        shortest = min((one.seconds for one in credible if one.seconds), default=None)
        if shortest:
            unit, scale = time_unit(shortest)
            times = [one.seconds for one in self.results]
            if not all(one.rate_of for one in self.results):
                columns[f"{time} ({unit})"] = [significant(one / scale) if one else "" for one in times]
            columns[ratio] = [f"{significant(one / shortest)}x" if one else "" for one in times]
        rate_unit = self.rate_unit()
        if rate_unit:
            numbers = (
                (rate.number() for rate in rates(one) if rate.unit == rate_unit) for one in self.results
            )
            columns[rate_unit] = [next(own, "") for own in numbers]
        return columns

    def table(self) -> dict[str, list[str]]:
        """The figures, and then the other columns of any table of results."""
        usual = summary.table(self.results)
        return self.figures() | {name: cells for name, cells in usual.items() if name not in ("Time", "Rate")}

    def rate_unit(self) -> str | None:
        """The one that is the most telling for most of the results."""
        first = Counter(rate.unit for one in self.results for rate in rates(one)[:1])
        return max(first, key=first.__getitem__, default=None)

    def scaling(self) -> tuple[str, list[Line]] | None:
        """Return the numeric parameter that has the most values, and the lines over it, if there are any."""
        columns = self.parameters()
        numeric = [name for name, cells in columns.items() if _is_numeric(cells)]
        if not numeric:
            return None
        across = max(numeric, key=lambda name: len(set(columns[name])))
        lines: dict[str, Line] = {}
        for row, (label, result) in enumerate(zip(columns.pop(across), self.results, strict=True)):
            others = [(name, cells[row]) for name, cells in columns.items() if cells[row]]
            name = ", ".join(f"{name}={text}" if text[0].isdigit() else text for name, text in others)
            number = _number(label)
            if number is not None and summary.is_credible(result):
                lines.setdefault(name, Line(name, [])).points.append((number, label, result))
        for line in lines.values():
            line.points.sort(key=lambda point: point[0])
        drawn = any(len(line.points) > 1 for line in lines.values())
        return (across, list(lines.values())) if drawn else None


def split_sweeps(results: Sequence[Result]) -> tuple[list[Result], list[Sweep]]:
    """Return the user's benchmarks that stand alone, and the sweeps."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.kind is None:
            groups.setdefault(result.group or result.test or result.id, []).append(result)
    alone = [members[0] for members in groups.values() if len(members) == 1]
    return alone, [Sweep(one_line(key), members) for key, members in groups.items() if len(members) > 1]


def _is_numeric(labels: list[str]) -> bool:
    distinct = set(filter(None, labels))
    numbers = set(map(_number, distinct))
    return None not in numbers and len(numbers) == len(distinct) > 1


def _number(label: str) -> float | None:
    """A shape such as 64x128 stands for its number of elements."""
    try:
        number = math.prod(map(float, label.split("x") if re.fullmatch(r"\d+(x\d+)+", label) else [label]))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
