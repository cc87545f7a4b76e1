"""Acceptances: small files that say a change in some benchmarks is intended."""

import json
import re
import uuid
from pathlib import Path

from pytest_mlx.files import write_atomically
from pytest_mlx.json_file import MIB, BadFileError, check_format, read_json_object
from pytest_mlx.results.codec import decode
from pytest_mlx.results.records import Acceptance, now, parse_time

FOLDER = "accepted"
FORMAT = 1


def write_acceptance(history: Path, ids: tuple[str, ...], reason: str) -> Path:
    time = now()
    name = f"{re.sub(r'[-:]', '', time[:19])}-{uuid.uuid4().hex[:12]}"
    path = history / FOLDER / f"{name}.json"
    document = {"format": FORMAT, **vars(Acceptance(name, ids, reason, time))}
    write_atomically(path, json.dumps(document, indent=1) + "\n")
    return path


def read_acceptance(path: Path) -> Acceptance:
    document = read_json_object(path, MIB)
    check_format(path, document, "acceptance file", FORMAT)
    try:
        acceptance = decode(Acceptance, {"name": path.stem, **document})
        parse_time(acceptance.time)
    except ValueError as error:
        raise BadFileError(path, f"is not an acceptance file: {error}") from None
    return acceptance
