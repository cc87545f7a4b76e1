"""Runs from the files and folders that people name on the command line."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pytest_mlx.counting.work import Work
from pytest_mlx.json_file import BadFileError
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results.history import StoredRun, read_newest_first, read_stored
from pytest_mlx.results.listing import Entry, Warn, future_warning, in_order, list_runs
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import decode_result, decode_run, read_document

_TREND_KEYS = (
    *("id", "seconds", "device", "outcome", "kind", "name", "rate_of", "unit", "verdict", "reason"),
    *("work_verdict", "work_change", "work_reason", "memory_verdict", "memory_reason", "causes"),
)
_WITHOUT_DEFAULT = [
    one.name for one in fields(Result) if one.default_factory is dict and one.name != "workload"
]
_EMPTY: dict[str, object] = {}


def load_run(path: Path) -> Run:
    """Read a result file, or pytest-benchmark's JSON. Raises BadFileError."""
    return decode_run(path, read_document(path))


def load_runs(paths: Iterable[Path], warn: Warn, latest: int | None = None) -> list[Run]:
    """Return the runs, the oldest first; with `latest`, only that many of each machine from a folder."""
    return _sorted(_decoded(_stored(paths, warn, latest), warn, for_trends=False))


def load_for_trends(paths: Iterable[Path], warn: Warn) -> list[Run]:
    """As load_runs, but a benchmark's earlier results hold only what a trend shows.

    Its latest one is whole. A million whole results would take 4 GiB.
    """
    return _sorted(_decoded(_stored(paths, warn, None), warn, for_trends=True))


def _sorted(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=in_order)


def _stored(paths: Iterable[Path], warn: Warn, latest: int | None) -> Iterator[tuple[StoredRun, bool]]:
    """Yield each run with whether its file was named, in which case a fault in it raises."""
    entries: list[Entry] = []
    for path in paths:
        if path.is_dir():
            entries += list_runs(path, warn)
            continue
        stored = read_stored(path)
        if not in_order(stored.run)[0]:
            warn(future_warning(str(path)))
        yield stored, True
    if latest is None:
        yield from ((one, False) for one in read_newest_first(entries, warn))
        return
    for key in dict.fromkeys(entry.hardware_key for entry in entries):
        runs = read_newest_first((entry for entry in entries if entry.hardware_key == key), warn)
        yield from ((one, False) for one in itertools.islice((one for one in runs if one.results), latest))


def _decoded(stored_runs: Iterable[tuple[StoredRun, bool]], warn: Warn, for_trends: bool) -> Iterator[Run]:
    seen: set[int] = set()
    summaries = _Summaries()
    for index, (stored, named) in enumerate(stored_runs):
        run = stored.run
        try:
            if for_trends and not named:
                results = summaries.results(stored)
            else:
                results = tuple(decode_result(stored.path, one) for one in stored.results.values())
        except BadFileError as error:
            if named:
                raise
            warn(f"{error}; skipped")
            continue
        digest = hash(
            (
                run.time or index,
                run.commit,
                machine_key(run.hardware),
                *((one.id, one.seconds) for one in results),
            )
        )
        if digest not in seen:  # else it is a copy
            seen.add(digest)
            yield replace(run, results=results)


class _Summaries:
    """Decodes runs, the newest first: a benchmark's first result whole, and the rest as small as can be."""

    def __init__(self) -> None:
        self._later: dict[tuple[str, bool, str, str], tuple[Result, dict[str, Any]]] = {}
        self._workloads: dict[str, dict[str, str]] = {}
        self._totals: dict[str, Work | None] = {}

    def results(self, stored: StoredRun) -> tuple[Result, ...]:
        machine, simulated = machine_key(stored.run.hardware), stored.run.hardware.simulated
        results = []
        for name, raw in stored.results.items():
            later = self._later.get(key := (machine, simulated, name, str(raw.get("device"))))
            result = self._summary(stored.path, raw) if later else decode_result(stored.path, raw)
            if later and result.work and result.work.repeatable and result.work != later[0].work:
                for side, whole in (later, (result, raw)):  # a step needs the lines on both its sides
                    object.__setattr__(side, "work", decode_result(stored.path, whole).work)
            self._later[key] = result, raw
            results.append(result)
        return tuple(results)

    def _summary(self, path: Path, raw: dict[str, Any]) -> Result:
        kept = {name: value for name in _TREND_KEYS if (value := raw.get(name)) is not None}
        if isinstance(against := raw.get("against"), dict):
            kept |= {"change": raw.get("change"), "against": {"commit": against.get("commit")}}
        checked = decode_result(path, {"seconds": None, **kept, "workload": raw.get("workload")})
        # Without __init__, the other fields take no memory: they read as the class's defaults.
        summary = object.__new__(Result)
        for name in ("seconds", *kept):
            value = getattr(checked, name)
            object.__setattr__(summary, name, sys.intern(value) if isinstance(value, str) else value)
        workload = self._workloads.setdefault(repr(checked.workload), checked.workload)
        object.__setattr__(summary, "workload", workload)
        object.__setattr__(summary, "work", self._work(path, raw))
        for name in _WITHOUT_DEFAULT:
            object.__setattr__(summary, name, _EMPTY)
        return summary

    def _work(self, path: Path, raw: dict[str, Any]) -> Work | None:
        """Return the count without its lines. Most runs repeat it, and share one object."""
        work = raw.get("work")
        totals = {**work, "by_line": None} if isinstance(work, dict) else work
        if (key := repr(totals)) not in self._totals:
            self._totals[key] = decode_result(path, {**raw, "work": totals}).work
        return self._totals[key]
