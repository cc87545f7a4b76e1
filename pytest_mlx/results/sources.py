"""Runs from the files and folders that people name on the command line, and their order by machine."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_mlx.files import BadFileError
from pytest_mlx.machine import machine_key
from pytest_mlx.results.history import Entry, Warn, future_warning, in_order, list_runs, read_newest_first
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import StoredRun, decode_result, read_run

_TREND_KEYS = (
    *("id", "seconds", "device", "outcome", "kind", "name", "rate_of", "unit", "workload", "code"),
    *("verdict", "reason", "change", "against", "acceptances", "causes", "parameters"),
    *("control_seconds", "control_spread", "control_response"),  # the class has no default for a dict
    *("work_verdict", "work_change", "work_reason", "memory_verdict", "memory_reason"),
)


def load_runs(
    paths: Iterable[Path],
    warn: Warn,
    latest: int | None = None,
    decode: Callable[[StoredRun], Run] = StoredRun.whole,
) -> list[Run]:
    """Return the runs, the oldest first; with `latest`, only that many of each machine from a folder.

    A bad file raises if it was named, and warns if it is in a folder. A run that is given twice counts once.
    """
    runs: list[Run] = []
    by_key: dict[str, list[Entry]] = {}
    for path in paths:
        if path.is_dir():
            for entry in list_runs(path, warn):
                by_key.setdefault(entry.hardware_key, []).append(entry)
        else:
            runs.append(read_run(path))
            if not in_order(runs[-1])[0]:
                warn(future_warning(path))
    for entries in by_key.values():
        found = (stored for stored in read_newest_first(entries, warn) if stored.results or latest is None)
        for stored in itertools.islice(found, latest):
            try:
                runs.append(decode(stored))
            except BadFileError as error:
                warn(f"{error}; skipped")
    return _distinct(runs)


def load_for_trends(paths: Iterable[Path], warn: Warn) -> list[Run]:
    """As load_runs, but a benchmark's earlier results hold only what a trend shows, to save memory."""
    later: dict[tuple[str, bool, str, str], tuple[Any, Result]] = {}

    def decode(stored: StoredRun) -> Run:
        hardware, results = stored.run.hardware, []
        for name, raw in stored.results.items():
            key = machine_key(hardware), hardware.simulated, name, str(raw.get("device"))
            if key in later and later[key][0] == raw.get("work"):
                result = decode_result(stored.path, {part: raw[part] for part in _TREND_KEYS if part in raw})
                kept = {part: getattr(result, part) for part in _TREND_KEYS}
                # The other fields then read as the class's defaults, and equal counts share one object.
                object.__setattr__(result, "__dict__", kept | {"work": later[key][1].work})
            else:
                result = decode_result(stored.path, raw)
            later[key] = raw.get("work"), result
            results.append(result)
        return replace(stored.run, results=tuple(results))

    return load_runs(paths, warn, decode=decode)


def by_machine(runs: Iterable[Run]) -> list[list[Run]]:
    """Return the runs of each machine and device, the oldest first."""
    groups: dict[tuple[str, bool, str | None], list[Run]] = {}
    for run in _distinct(runs):
        groups.setdefault((machine_key(run.hardware), run.hardware.simulated, device_of(run)), []).append(run)
    # A run that timed nothing adds nothing to a machine that has other runs.
    timed = {key[:2] for key, group in groups.items() if group[0].results}
    return [group for key, group in groups.items() if group[0].results or key[:2] not in timed]


def device_of(run: Run) -> str | None:
    """Return the device that the run was for: the GPU if any result used it. None if it timed nothing."""
    devices = {result.device or "" for result in run.results}
    return "gpu" if "gpu" in devices else max(devices, default=None)


def _distinct(runs: Iterable[Run]) -> list[Run]:
    # Twin machines may start in the same second, but never measure the same times.
    unique: dict[object, Run] = {}
    for run in runs:
        times = [(result.id, result.seconds) for result in run.results]
        unique.setdefault((run.time or id(run), run.commit, run.hardware, *times), run)
    return sorted(unique.values(), key=in_order)
