"""The machines that the page shows, and the table that sets them side by side."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pytest_mlx.judge.trends import Trend, build_trends
from pytest_mlx.machine.description import describe, short_name
from pytest_mlx.machine.identity import virtual_macos
from pytest_mlx.report import formatting, summary
from pytest_mlx.results.history import in_order
from pytest_mlx.results.records import Past, Result, Run
from pytest_mlx.results.sources import by_machine, device_of


@dataclass(frozen=True)
class Machine:
    label: str  # short, and unlike any other on the page
    description: str
    runs: list[Run]
    trends: list[Trend]

    @property
    def latest(self) -> Run:
        return self.runs[-1]

    @functools.cached_property
    def standing(self) -> dict[str, Past]:
        """Each benchmark's latest result, by id. A run may have selected only a few."""
        found: dict[str, Past] = {}
        for run in self.runs:
            for result_id in run.vanished:
                found.pop(result_id, None)
            found.update((result.id, Past(result, run)) for result in run.results)
        return found

    @functools.cached_property
    def current(self) -> Run:
        """The latest run, as if it had every benchmark."""
        return replace(self.latest, results=tuple(one.result for one in self.standing.values()))

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each benchmark's name on the page, by id."""
        return _names([trend.points[-1].result for trend in self.trends] + list(self.current.results))

    def named(self, results: Sequence[Result]) -> list[str]:
        return [self.names[result.id] for result in results]

    def ages(self, results: Sequence[Result]) -> dict[str, list[str]]:
        """A column that dates the results of earlier runs, if there are any."""
        runs = [self.standing[result.id].run for result in results]
        cells = ["" if run is self.latest else _when(run) for run in runs]
        return {"Earlier run": cells} if any(cells) else {}


def machines(runs: Sequence[Run]) -> list[Machine]:
    """The one that ran last comes first."""
    groups = sorted(by_machine(runs), key=lambda group: in_order(group[-1]), reverse=True)
    labels = _labels([group[-1] for group in groups])
    return [
        Machine(label, describe(group[-1].hardware), group, sorted(build_trends(group), key=_is_built_in))
        for label, group in zip(labels, groups, strict=True)
    ]


def comparison(fleet: list[Machine]) -> dict[str, list[str]]:
    """Return each benchmark's name, and its latest figure on each machine, all in one unit."""
    rows: dict[str, list[Result | None]] = {}
    for column, machine in enumerate(fleet):
        for result in filter(summary.is_credible, machine.current.results):
            if result.kind != "sweep" and result.seconds:
                rows.setdefault(result.id, [None] * len(fleet))[column] = result
    names = _names(result for results in rows.values() for result in results if result)
    return {names[result_id]: _in_one_unit(results) for result_id, results in rows.items()}


def _in_one_unit(results: list[Result | None]) -> list[str]:
    """Return the first rate that all declare, or else the times."""
    rates = [{rate.unit: rate for rate in formatting.declared_rates(result)} for result in results if result]
    if shared := [unit for unit in rates[0] if all(unit in own for own in rates)]:
        cells = [f"{own[shared[0]].number()} {shared[0]}" for own in rates]
    else:
        times = [result.seconds or 0 for result in results if result]
        unit, scale = formatting.time_unit(min(times))
        cells = [f"{formatting.significant(seconds / scale)} {unit}" for seconds in times]
    return [cells.pop(0) if result else "" for result in results]


def _names(results: Iterable[Result]) -> dict[str, str]:
    """Name each by id, like "test_add[256, float32]". It keeps its file, or its id, only if it needs to."""
    forms = {}
    for result in results:
        whole = formatting.name_of(result)
        if result.test and result.parameters:
            whole = formatting.one_line(f"{result.test}[{', '.join(result.parameters.values())}]")
        forms[result.id] = [whole.split("::", 1)[-1] if not result.kind else whole, whole]
    uses = Counter(form for own in forms.values() for form in set(own))
    return {
        result_id: next((form for form in own if uses[form] == 1), formatting.one_line(result_id))
        for result_id, own in forms.items()
    }


def _is_built_in(trend: Trend) -> bool:
    return trend.points[-1].result.kind is not None


def _when(run: Run) -> str:
    return ", ".join(filter(None, (formatting.moment(run), run.commit and run.commit[:7]))) or "undated"


def _labels(runs: list[Run]) -> list[str]:
    labels = ["simulated " * run.hardware.simulated + short_name(run.hardware) for run in runs]
    details = (
        [(device_of(run) or "").upper() for run in runs],
        [f"{run.hardware.gpu_cores} GPU cores" if run.hardware.gpu_cores else "" for run in runs],
        [f"{run.hardware.total_memory_gb:.0f} GiB" if run.hardware.total_memory_gb else "" for run in runs],
        [f"macOS {macos}" if (macos := virtual_macos(run.hardware)) else "" for run in runs],
        [run.hardware.model or "" for run in runs],
        [f"no. {number}" for number, _ in enumerate(runs, 1)],
    )
    for detail in details:
        # A detail is added only where it tells namesakes apart.
        kinds = Counter(label for label, _ in set(zip(labels, detail, strict=True)))
        labels = [
            f"{label}, {text}" if text and kinds[label] > 1 else label
            for label, text in zip(labels, detail, strict=True)
        ]
    return labels
