"""The machines that the page shows, and the table that sets them side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_mlx.analysis.trends import Trend, build_trends
from pytest_mlx.machine.description import describe, short_name
from pytest_mlx.machine.identity import virtual_macos
from pytest_mlx.report import findings
from pytest_mlx.report.fleet import by_machine, device_of
from pytest_mlx.results.listing import in_order
from pytest_mlx.results.records import Result, Run


@dataclass(frozen=True)
class Machine:
    label: str  # short, and unlike any other on the page
    description: str
    runs: list[Run]
    trends: list[Trend]

    @property
    def latest(self) -> Run:
        return self.runs[-1]


def machines(runs: Sequence[Run]) -> list[Machine]:
    """The one that ran last comes first."""
    groups = sorted(by_machine(runs), key=lambda group: in_order(group[-1]), reverse=True)
    labels = _labels([group[-1] for group in groups])
    return [
        Machine(label, describe(group[-1].hardware), group, build_trends(group))
        for label, group in zip(labels, groups, strict=True)
    ]


def comparison(fleet: list[Machine]) -> dict[str, list[Result | None]]:
    """For each benchmark, its result in each machine's latest run."""
    rows: dict[str, list[Result | None]] = {}
    for column, machine in enumerate(fleet):
        for result in filter(findings.is_credible, machine.latest.results):
            if result.kind != "sweep":
                rows.setdefault(result.id, [None] * len(fleet))[column] = result
    return rows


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
