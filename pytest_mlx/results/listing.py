"""Finding stored runs and putting them in order, without reading them whole."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from pytest_mlx.json_file import BadFileError
from pytest_mlx.machine.identity import hardware_key
from pytest_mlx.results import acceptance
from pytest_mlx.results.records import Acceptance, Run, parse_time
from pytest_mlx.results.result_file import decode_header, read_document

Warn = Callable[[str], None]

_CLOCK_SLACK = timedelta(minutes=10)  # two runners' clocks may differ a little
_NAME = re.compile(r"(\d{8}T\d{12}Z)-([0-9a-f]{10})-[0-9a-f]{12}\.json")
_HEAD_BYTES = 8192


class Entry(NamedTuple):
    """Entries sort by age, the oldest first. A run that is dated in the future counts as the oldest."""

    credible_date: bool
    stamp: str
    path: str
    hardware_key: str


def file_name(run: Run) -> str:
    """The time and machine are in the name, so that other machines' and old files need not be opened."""
    return f"{_stamp(parse_time(run.time))}-{hardware_key(run.hardware)}-{uuid.uuid4().hex[:12]}.json"


def in_order(run: Run) -> tuple[bool, datetime]:
    """Return the key that sorts runs as their entries sort."""
    time = parse_time(run.time)
    return time <= datetime.now(UTC) + _CLOCK_SLACK, time


def list_runs(source: Path, warn: Warn) -> list[Entry]:
    """List a file, or all runs under a folder. A bad file raises if it was named, and warns in a folder."""
    horizon = _stamp(datetime.now(UTC) + _CLOCK_SLACK)
    keys: dict[str, str] = {}
    entries = []
    for folder, name, accepted in _walk(source, warn):
        if accepted:
            continue
        path = os.path.join(folder, name)  # noqa: PTH118 (Path is slow for 10,000 files)
        try:
            named = _NAME.fullmatch(name)
            stamp, key = named.groups() if named else _look_inside(regular_file(Path(path)), keys)
        except BadFileError as error:
            warn(f"{error}; skipped")
        else:
            entries.append(Entry(stamp <= horizon, stamp, path, key))
    if future := [entry.path for entry in entries if not entry.credible_date]:
        warn(future_warning(future[0], len(future) - 1))
    return sorted(entries)


def future_warning(path: str, others: int = 0) -> str:
    more = f", like {others} more" if others else ""
    return f"{path}: is dated in the future{more}, so it counts as the oldest run; check that machine's clock"


def read_acceptances(folder: Path, warn: Warn) -> list[Acceptance]:
    found = []
    for parent, name, accepted in _walk(folder, lambda message: None):  # list_runs names a bad folder
        try:
            if accepted:
                found.append(acceptance.read_acceptance(regular_file(Path(parent, name))))
        except BadFileError as error:
            warn(f"{error}; skipped")
    return found


def regular_file(path: Path) -> Path:
    if not path.is_file():  # reading a pipe would wait for ever
        raise BadFileError(path, "is not a regular file")
    return path


def _walk(folder: Path, warn: Warn) -> Iterator[tuple[str, str, bool]]:
    """Yield the folder and name of each file that is not hidden, and whether it is an acceptance."""
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: warn(f"{error.filename}: cannot be read ({error.strerror}); skipped")
    ):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        accepted = Path(parent).name == acceptance.FOLDER and Path(parent) != folder
        yield from ((parent, name, accepted) for name in sorted(names) if not name.startswith("."))


def _stamp(moment: datetime) -> str:
    moment = moment.astimezone(UTC) if 1 < moment.year < 9999 else moment
    return f"{moment.year:04}{moment:%m%dT%H%M%S%f}Z"


def _look_inside(path: Path, keys: dict[str, str]) -> tuple[str, str]:
    """Return the stamp and hardware key of a file that was renamed, or written by --mlx-json."""
    try:
        with path.open("rb", buffering=0) as file:
            head = json.loads(file.read(_HEAD_BYTES).partition(b'"results"')[0] + b'"results": []}')
        if (hardware := repr(head["hardware"])) not in keys:
            keys[hardware] = hardware_key(decode_header(path, head).hardware)
        return _stamp(parse_time(head["time"])), keys[hardware]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        run = decode_header(path, read_document(path))  # another layout, or an error to name
        return _stamp(parse_time(run.time)), hardware_key(run.hardware)
