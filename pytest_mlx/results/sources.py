"""Runs from the files and folders that people name on the command line, and their order by machine."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pytest_mlx.counting.work import Work
from pytest_mlx.files import BadFileError
from pytest_mlx.machine import ESTIMATED, machine_key, machine_label
from pytest_mlx.results.history import IN_THE_FUTURE, Entry, Warn, in_order, list_runs, read_newest_first
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import StoredRun, decode_result, read_run

_BULKY = {"samples", "functions", "profile", "anchor", "first_work", "work"}


def load_runs(paths: Iterable[Path], warn: Warn, latest: int | None = None) -> list[Run]:
    """Return the runs, the oldest first; with `latest`, only that many of each machine from a folder.

    A bad file raises if it was named, and warns if it is in a folder. A run that is given twice counts once.
    """
    runs = []
    by_key: dict[str, list[Entry]] = {}
    for path in paths:
        if path.is_dir():
            for entry in list_runs(path, warn):
                by_key.setdefault(entry.hardware_key, []).append(entry)
        else:
            runs.append(read_run(path))
            if not in_order(runs[-1])[0]:
                warn(f"{path}: {IN_THE_FUTURE}")
    counts: dict[object, Work | None] = {}
    for entries in by_key.values():
        found = (stored for stored in read_newest_first(entries, warn) if stored.results or latest is None)
        for stored in itertools.islice(found, latest):
            try:
                runs.append(_decode(stored, counts))
            except BadFileError as error:
                warn(f"{error}; skipped")
    return _distinct(runs)


def _decode(stored: StoredRun, counts: dict[object, Work | None]) -> Run:
    """To save memory, a result shares its count with a later one, and then keeps only what a trend shows."""
    machine, results = machine_key(stored.run.hardware), []
    for name, raw in stored.results.items():
        key = machine, name, str([raw.get("device"), raw.get("work")])
        if key in counts:
            slim = {part: raw[part] for part in raw.keys() - _BULKY}
            result = replace(decode_result(stored.path, slim), work=counts[key])
        else:
            result = decode_result(stored.path, raw)
            counts[key] = result.work
        results.append(result)
    return replace(stored.run, results=tuple(results))


def by_machine(runs: Iterable[Run]) -> list[list[Run]]:
    """Return the runs of each machine and device, the oldest first."""
    groups: dict[tuple[object, ...], list[Run]] = {}
    for run in _distinct(runs):
        groups.setdefault((machine_key(run.hardware), run.hardware.simulated, _device(run)), []).append(run)
    # A run that timed nothing adds nothing to a machine that has other runs.
    timed = {key[:2] for key, group in groups.items() if group[0].results}
    return [group for key, group in groups.items() if group[0].results or key[:2] not in timed]


def title_of(run: Run) -> str:
    """Return what tells the run's group in by_machine from the others."""
    label = machine_label(run.hardware)
    if run.hardware.model == ESTIMATED:
        return label
    return ", ".join(filter(None, [label, _device(run), "simulated" * run.hardware.simulated]))


def counted_for(result: Result) -> str | None:
    """Like "counted for Metal". None if its figures are of the device that it ran on."""
    if result.work and result.work.machine:
        return f"{'estimated' if result.estimate else 'counted'} for {result.work.machine}"
    return None


def _device(run: Run) -> str | None:
    """Return what its counts are for, or else "gpu" if any result used it. None if it has no results."""
    ran_on = max((result.device or "" for result in run.results), default=None)
    return next(filter(None, map(counted_for, run.results)), ran_on)


def _distinct(runs: Iterable[Run]) -> list[Run]:
    # Twin machines may start in the same second, but never measure the same times.
    unique: dict[object, Run] = {}
    for run in runs:
        times = [(result.id, result.seconds, counted_for(result)) for result in run.results]
        unique.setdefault((run.time or id(run), run.commit, run.hardware, *times), run)
    return sorted(unique.values(), key=in_order)
