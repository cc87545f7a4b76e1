"""One machine's saved runs, of which only those that a verdict needs are read."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_mlx.json_file import BadFileError
from pytest_mlx.machine.identity import hardware_key, machine_key
from pytest_mlx.results.listing import Entry, Warn, list_runs, read_acceptances, regular_file
from pytest_mlx.results.records import Acceptance, Past, Result, Run, same_workload
from pytest_mlx.results.result_file import decode_header, decode_result, read_document

# A benchmark that this many runs in a row of its machine do not have, counts as new.
MAX_ABSENT_RUNS = 200
_RECENT_RUNS = 5


@dataclass(frozen=True)
class StoredRun:
    path: Path
    run: Run  # without its results, which are decoded only when they are asked for
    results: dict[str, Any]


def read_stored(path: Path) -> StoredRun:
    document = read_document(path)
    run = decode_header(path, document)
    if not all(isinstance(one, dict) and isinstance(one.get("id"), str) for one in document["results"]):
        raise BadFileError(path, 'is damaged: a result has no "id"')
    return StoredRun(path, run, {one["id"]: one for one in document["results"]})


def read_newest_first(entries: Iterable[Entry], warn: Warn) -> Iterator[StoredRun]:
    for entry in sorted(entries, reverse=True):
        try:
            yield read_stored(regular_file(Path(entry.path)))
        except BadFileError as error:
            warn(f"{error}; skipped")


class History:
    def __init__(
        self, newest_first: Iterator[StoredRun], acceptances: Sequence[Acceptance], warn: Warn
    ) -> None:
        self._unread, self.acceptances, self._warn = newest_first, acceptances, warn
        self._read: list[StoredRun] = []

    def past(self, result_id: str, device: str | None, workload: Mapping[str, str]) -> Iterator[Past]:
        """Yield the stored results of this benchmark and workload, the newest first.

        pytest-benchmark's files record neither device nor workload, so a device of None matches any.
        """
        absent = 0
        seen = set()
        for stored in self.runs():
            result = self._decode(stored, result_id)
            if result is None or not _comparable(result, device, workload):
                if (absent := absent + 1) >= MAX_ABSENT_RUNS:
                    return
            elif not stored.run.time or (stored.run.time, result.seconds) not in seen:  # else it is a copy
                absent = 0
                seen.add((stored.run.time, result.seconds))
                yield Past(result, stored.run)

    def recent_ids(self, with_rates: bool = True) -> set[str]:
        """Return the benchmarks of the last few runs, less those that a saved run has listed as vanished."""
        ids: set[str] = set()
        for stored in reversed(list(itertools.islice(self.runs(), _RECENT_RUNS))):
            ids = ids.difference(stored.run.vanished)
            ids.update(key for key, raw in stored.results.items() if with_rates or not raw.get("rate_of"))
        return ids

    def runs(self) -> Iterator[StoredRun]:
        for index in itertools.count():
            self._read += itertools.islice(self._unread, index == len(self._read))
            if index >= len(self._read):
                return
            yield self._read[index]

    def _decode(self, stored: StoredRun, result_id: str) -> Result | None:
        try:
            return (
                decode_result(stored.path, stored.results[result_id]) if result_id in stored.results else None
            )
        except BadFileError as error:
            self._warn(f"{error}; skipped")
            return None


def _comparable(result: Result, device: str | None, workload: Mapping[str, str]) -> bool:
    alike = result.device == device and same_workload(result.workload, workload)
    return alike or None in (result.device, device)


def open_history(folder: Path, run: Run, warn: Warn) -> History:
    """Return the other runs of this run's machine."""
    if not folder.exists():
        return History(iter(()), (), warn)
    key, machine = hardware_key(run.hardware), machine_key(run.hardware)
    entries = [entry for entry in list_runs(folder, warn) if entry.hardware_key == key]
    others = (
        stored
        for stored in read_newest_first(entries, warn)
        if machine_key(stored.run.hardware) == machine
        and not stored.run.hardware.simulated
        and stored.run.time != run.time
    )
    return History(others, read_acceptances(folder, warn), warn)
