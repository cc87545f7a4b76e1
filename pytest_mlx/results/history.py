"""The history: finding stored runs, putting them in order, and reading only those that a verdict needs."""

import itertools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

from pytest_mlx.files import BadFileError
from pytest_mlx.machine import hardware_key, machine_key
from pytest_mlx.results.records import Acceptance, Past, Run, parse_time
from pytest_mlx.results.result_file import ACCEPTED, StoredRun, decode_result, read_acceptance, read_stored

T = TypeVar("T")
Warn = Callable[[str], None]

# A benchmark that this many runs in a row of its machine do not have, counts as new.
MAX_ABSENT_RUNS = 200
IN_THE_FUTURE = "is dated in the future, so it counts as the oldest run; check that machine's clock"
_RECENT_RUNS = 5
_CLOCK_SLACK = timedelta(minutes=10)  # two runners' clocks may differ a little
_NAME = re.compile(r"(\d{8}T\d{12}Z)-([0-9a-f]{10})-[0-9a-f]{12}\.json")


class Entry(NamedTuple):
    """Entries sort by age, the oldest first. A run that is dated in the future counts as the oldest."""

    credible_date: bool
    stamp: str
    path: Path
    hardware_key: str


class History:
    """One machine's saved runs."""

    def __init__(
        self, newest_first: Iterator[StoredRun], acceptances: Sequence[Acceptance], warn: Warn
    ) -> None:
        self._runs, self.acceptances, self._warn = newest_first, acceptances, warn

    def past(self, result_id: str) -> Iterator[Past]:
        """Yield the stored results with this id, the newest first."""
        absent = 0
        seen = set()
        for stored in self.runs():
            absent += 1
            if result_id in stored.results:
                absent = 0
                try:
                    result = decode_result(stored.path, stored.results[result_id])
                except BadFileError as error:
                    self._warn(f"{error}; skipped")
                    continue
                is_copy = stored.run.time and (stored.run.time, result.seconds) in seen
                seen.add((stored.run.time, result.seconds))
                if not (is_copy or result.raised):
                    yield Past(result, stored.run)
            if absent >= MAX_ABSENT_RUNS:
                return

    def recent_ids(self, with_rates: bool = True) -> set[str]:
        """Return the benchmarks of the last few runs, less those that a saved run has listed as vanished."""
        ids: set[str] = set()
        for stored in reversed(list(itertools.islice(self.runs(), _RECENT_RUNS))):
            ids = ids.difference(stored.run.vanished)
            measured = {key: raw for key, raw in stored.results.items() if raw.get("device")}
            ids.update(key for key, raw in measured.items() if with_rates or not raw.get("rate_of"))
        return ids

    def runs(self) -> Iterator[StoredRun]:
        """Return them from the newest on. Each file is read once, when it is first reached."""
        self._runs, again = itertools.tee(self._runs)
        return again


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
        and stored.run.hardware.simulated == run.hardware.simulated
        and stored.run.time != run.time
    )
    return History(others, read_acceptances(folder, warn), warn)


def file_name(run: Run) -> str:
    """The time and machine are in the name, so that other machines' and old files need not be opened."""
    return f"{_stamp(parse_time(run.time))}-{hardware_key(run.hardware)}-{uuid.uuid4().hex[:12]}.json"


def in_order(run: Run) -> tuple[bool, datetime]:
    """Return the key that sorts runs as their entries sort."""
    time = parse_time(run.time)
    return time <= datetime.now(UTC) + _CLOCK_SLACK, time


def list_runs(folder: Path, warn: Warn) -> list[Entry]:
    horizon = _stamp(datetime.now(UTC) + _CLOCK_SLACK)
    entries = []
    for path in _files(folder, warn, accepted=False):
        if named := _NAME.fullmatch(path.name):
            stamp, key = named.groups()
        elif stored := _read(read_stored, path, warn):
            stamp, key = _stamp(parse_time(stored.run.time)), hardware_key(stored.run.hardware)
        else:
            continue
        entries.append(Entry(stamp <= horizon, stamp, path, key))
    entries.sort()
    if entries and not entries[0].credible_date:
        warn(f"{entries[0].path}: {IN_THE_FUTURE}")
    return entries


def read_newest_first(entries: Iterable[Entry], warn: Warn) -> Iterator[StoredRun]:
    return filter(None, (_read(read_stored, entry.path, warn) for entry in sorted(entries, reverse=True)))


def read_acceptances(folder: Path, warn: Warn) -> list[Acceptance]:
    paths = _files(folder, lambda message: None, accepted=True)  # list_runs names a bad folder
    return list(filter(None, (_read(read_acceptance, path, warn) for path in paths)))


def _read(read: Callable[[Path], T], path: Path, warn: Warn) -> T | None:
    """Read a file that was found in a folder, where a bad one costs only itself."""
    try:
        if not path.is_file():  # reading a pipe would wait for ever
            raise BadFileError(path, "is not a regular file")
        return read(path)
    except BadFileError as error:
        warn(f"{error}; skipped")
        return None


def _files(folder: Path, warn: Warn, accepted: bool) -> Iterator[Path]:
    """Yield the acceptances under a folder, or else all other files that are not hidden."""
    for name, folders, files in os.walk(
        folder, onerror=lambda error: warn(f"{error.filename}: cannot be read ({error.strerror}); skipped")
    ):
        parent = Path(name)
        folders[:] = sorted(one for one in folders if not one.startswith("."))
        if accepted == (parent.name == ACCEPTED and parent != folder):
            yield from (parent / one for one in sorted(files) if not one.startswith("."))


def _stamp(moment: datetime) -> str:
    if 1 < moment.year < 9999:
        moment = moment.astimezone(UTC)
    return f"{moment.year:04}{moment:%m%dT%H%M%S%f}Z"
