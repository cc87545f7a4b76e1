"""Acceptances: small files that say a change in some benchmarks is intended."""

import json
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from pytest_mlx.bench.environment import now
from pytest_mlx.files import write_atomically
from pytest_mlx.results.codec import decode
from pytest_mlx.results.result_file import parse_time
from vllm_mlx.json_file import MIB, BadFileError, check_format, read_json_object

FOLDER = "accepted"
FORMAT = 1


@dataclass(frozen=True)
class Acceptance:
    name: str  # what results record once they have honoured it
    ids: tuple[str, ...]
    reason: str
    time: str | None = None

    def covers(self, result_id: str) -> bool:
        return any(selects(one, result_id) for one in self.ids)


def selects(given: str, result_id: str) -> bool:
    """As on pytest's command line, a folder, file, class or function stands for everything in it."""
    given = given.rstrip("/")
    return result_id == given or result_id.startswith((given + "[", given + "::", given + "/"))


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
