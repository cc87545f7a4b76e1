"""The history: a folder of result files, of which a run reads only those that it needs."""

import itertools
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_mlx.analysis.baseline import Past
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results import acceptance
from pytest_mlx.results.codec import decode
from pytest_mlx.results.identity import same_workload
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import MAX_FILE_BYTES, check_times, decode_run, parse_time
from vllm_mlx.json_file import BadFileError, read_json_object

Warn = Callable[[str], None]

# A benchmark that this many runs in a row of its machine do not have, counts as new.
MAX_ABSENT_RUNS = 200
_RECENT_RUNS = 5
_NAME = re.compile(r"(\d{8}T\d{12}Z)-([0-9a-f]{10})-[0-9a-f]{12}\.json")
_LEADING_TIME = re.compile(rb'\s*\{\s*"format":\s*1,\s*"time":\s*"([^"]+)"')


def file_name(run: Run) -> str:
    """The time and machine are in the name, so that other machines' and old files need not be opened."""
    return f"{_stamp(parse_time(run.time))}-{machine_key(run.hardware)}-{uuid.uuid4().hex[:12]}.json"


def _stamp(moment: datetime) -> str:
    moment = moment.astimezone(UTC) if 1 < moment.year < 9999 else moment
    return f"{moment.year:04}{moment:%m%dT%H%M%S%f}Z"


def walk(folder: Path, warn: Warn) -> Iterator[tuple[str, str, bool]]:
    """The folder and name of each file, and whether it is an acceptance. Hidden ones are left out."""
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: warn(f"{error.filename}: cannot be read ({error.strerror}); skipped")
    ):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        accepted = Path(parent).name == acceptance.FOLDER and Path(parent) != folder
        yield from ((parent, name, accepted) for name in sorted(names) if not name.startswith("."))


@dataclass(frozen=True)
class _StoredRun:
    path: Path
    run: Run  # without its results, which are decoded only when they are asked for
    results: dict[str, Any]


class History:
    """One machine's view of the folder, as it was when this object was made."""

    def __init__(self, folder: Path, machine: str, warn: Warn) -> None:
        self._machine, self._warn = machine, warn
        self._loaded: list[_StoredRun] = []
        self.acceptances: list[acceptance.Acceptance] = []
        self._unread: list[tuple[str, str, str]] = []
        for parent, name, accepted in walk(folder, warn) if folder.exists() else ():
            try:
                if accepted:
                    self.acceptances.append(acceptance.read_acceptance(regular_file(Path(parent, name))))
                elif not (named := _NAME.fullmatch(name)):
                    self._unread.append((_stamp(_time_inside(Path(parent, name))), name, parent))
                elif named[2] == machine:
                    self._unread.append((named[1], name, parent))
            except BadFileError as error:
                warn(f"{error}; skipped")
        self._unread.sort()

    def past(self, like: Result) -> Iterator[Past]:
        """The stored results of this benchmark and workload, the newest first."""
        absent = 0
        seen = set()
        for stored in self._runs():
            result = self._decode(stored, like.id)
            if result is None or not same_workload(result, like):
                if (absent := absent + 1) >= MAX_ABSENT_RUNS:
                    return
            elif not stored.run.time or (stored.run.time, result.seconds) not in seen:  # else it is a copy
                absent = 0
                seen.add((stored.run.time, result.seconds))
                yield Past(result, stored.run)

    def suite_runs(self) -> Iterator[Run]:
        """The runs with only their built-in results, the newest first."""
        for stored in itertools.islice(self._runs(), MAX_ABSENT_RUNS):
            kernels = (self._decode(stored, name) for name, one in stored.results.items() if one.get("kind"))
            yield replace(stored.run, results=tuple(filter(None, kernels)))

    def recent_ids(self) -> set[str]:
        """The benchmarks of the last few runs, less those that a saved run has listed as vanished."""
        ids: set[str] = set()
        for stored in reversed(list(itertools.islice(self._runs(), _RECENT_RUNS))):
            ids = ids.difference(stored.run.vanished).union(stored.results)
        return ids

    def _runs(self) -> Iterator[_StoredRun]:
        for index in itertools.count():
            while index >= len(self._loaded) and self._unread:
                _, name, parent = self._unread.pop()
                self._load(Path(parent, name))
            if index >= len(self._loaded):
                return
            yield self._loaded[index]

    def _load(self, path: Path) -> None:
        try:
            run, results = _read(path)
        except BadFileError as error:
            self._warn(f"{error}; skipped")
            return
        if machine_key(run.hardware) == self._machine and not run.hardware.simulated:
            self._loaded.append(_StoredRun(path, run, results))

    def _decode(self, stored: _StoredRun, result_id: str) -> Result | None:
        if result_id not in stored.results:
            return None
        try:
            result = decode(Result, stored.results[result_id])
            check_times(result)
        except ValueError as error:
            self._warn(f"{stored.path}: is damaged: {error}; skipped")
            return None
        return result


def _read(path: Path) -> tuple[Run, dict[str, Any]]:
    document = read_json_object(regular_file(path), MAX_FILE_BYTES)
    results = document.get("results")
    run = decode_run(path, {**document, "results": [] if isinstance(results, list) else None})
    if not all(isinstance(one, dict) and isinstance(one.get("id"), str) for one in document["results"]):
        raise BadFileError(path, 'is damaged: a result has no "id"')
    if "MLX" not in run.versions and run.hardware.mlx_version:
        run = replace(run, versions={**run.versions, "MLX": run.hardware.mlx_version})
    return run, {one["id"]: one for one in document["results"]}


def regular_file(path: Path) -> Path:
    if not path.is_file():  # reading a pipe would wait for ever
        raise BadFileError(path, "is not a regular file")
    return path


def _time_inside(path: Path) -> datetime:
    """For a file that was renamed, or written by --mlx-json."""
    try:
        with regular_file(path).open("rb", buffering=0) as file:
            if leading := _LEADING_TIME.match(file.read(128)):
                return parse_time(leading[1].decode())
    except (OSError, ValueError):
        pass  # reading it in full names the cause
    return parse_time(_read(path)[0].time)
