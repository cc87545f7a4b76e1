"""Each benchmark's past on each machine, cut into levels."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_mlx.analysis.steps import find_steps, noise_of
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results.records import Past, Run, same_workload


@dataclass(frozen=True)
class Level:
    """The points from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    seconds: float
    noise: float  # two standard deviations between runs, as a fraction


@dataclass(frozen=True)
class Trend:
    machine: str
    hardware: HardwareInfo
    id: str
    device: str | None
    points: tuple[Past, ...]
    levels: tuple[Level, ...]


def build_trends(oldest_first: Iterable[Run]) -> list[Trend]:
    series: dict[tuple[str, str, str | None], list[Past]] = {}
    for run in oldest_first:
        machine = machine_key(run.hardware)
        for result in () if run.hardware.simulated else run.results:
            if result.seconds is not None:
                series.setdefault((machine, result.id, result.device), []).append(Past(result, run))
    return [
        Trend(machine, points[-1].run.hardware, result_id, device, tuple(points), _levels(points))
        for (machine, result_id, device), points in series.items()
    ]


def _levels(points: Sequence[Past]) -> tuple[Level, ...]:
    starts: list[int] = []
    times = [point.result.seconds for point in points if point.result.seconds is not None]
    workloads = itertools.pairwise(point.result.workload for point in points)
    restarts = [index for index, pair in enumerate(workloads, 1) if not same_workload(*pair)]
    for offset, stop in itertools.pairwise([0, *restarts, len(points)]):
        results = [point.result for point in points[offset:stop]]
        confirmed = results[-1].verdict in ("slower", "faster") or (
            results[-1].verdict == "new" and bool(results[-1].acceptances)
        )
        starts += [offset + step for step in (0, *find_steps(times[offset:stop], confirmed))]
    levels = []
    for start, stop in itertools.pairwise([*starts, len(points)]):
        seconds = times[start:stop]
        noise = min(0.99, -math.expm1(-2 * noise_of(seconds)))
        levels.append(Level(start, stop, statistics.median(seconds), noise))
    return tuple(levels)
