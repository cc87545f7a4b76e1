"""Sorting runs by machine, for the reports that cover several."""

from collections.abc import Iterable

from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results.listing import in_order
from pytest_mlx.results.records import Run


def by_machine(runs: Iterable[Run]) -> list[list[Run]]:
    """The runs of each machine and device, oldest first. A run that is given twice counts once."""
    groups: dict[tuple[str, bool, str | None], list[Run]] = {}
    for run in _distinct(runs):
        groups.setdefault((machine_key(run.hardware), run.hardware.simulated, device_of(run)), []).append(run)
    # A run that timed nothing adds nothing to a machine that has other runs.
    timed = {key[:2] for key, group in groups.items() if group[0].results}
    return [group for key, group in groups.items() if group[0].results or key[:2] not in timed]


def device_of(run: Run) -> str | None:
    """The device that the run was for: the GPU if any result used it. None if it timed nothing."""
    devices = {result.device or "" for result in run.results}
    return "gpu" if "gpu" in devices else max(devices, default=None)


def _distinct(runs: Iterable[Run]) -> list[Run]:
    # Twin machines may start in the same second, but never measure the same times.
    unique = {
        (run.time or id(run), run.commit, run.hardware, *(one.seconds for one in run.results)): run
        for run in runs
    }
    return sorted(unique.values(), key=in_order)
