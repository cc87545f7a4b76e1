"""The result file, a Run as JSON; and acceptances, small files that say a change is intended."""

import json
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_mlx.files import (
    MIB,
    BadFileError,
    check_format,
    decode,
    read_json_object,
    to_json,
    write_atomically,
)
from pytest_mlx.hardware.info import UNKNOWN_CHIP
from pytest_mlx.results.pytest_benchmark_import import from_pytest_benchmark
from pytest_mlx.results.records import FORMAT, Acceptance, Result, Run, now, parse_time
from pytest_mlx.results.upgrade import upgrade

MAX_FILE_BYTES = 64 * MIB
ACCEPTED = "accepted"  # the history's folder of acceptances
# Nothing real is outside these, and inside them no ratio or square of two times overflows.
_LEAST_SECONDS, _MOST_SECONDS = 1e-15, 1e9
_NO_HARDWARE = {"chip_name": UNKNOWN_CHIP} | dict.fromkeys(
    ("total_memory_gb", "memory_bandwidth_gbs", "gpu_cores")
)


class StoredRun(NamedTuple):
    """A file that has been parsed. Its results are decoded only when they are asked for."""

    path: Path
    run: Run  # without its results
    results: dict[str, Any]  # by id


def dump_run(run: Run) -> str:
    """One line a key and a result: compact, yet readable in a diff."""
    document = dict(vars(run))
    results = ",\n".join(f"  {to_json(result)}" for result in document.pop("results"))
    head = {"format": FORMAT, "time": document.pop("time"), **document}
    lines = "".join(f' "{key}": {to_json(value)},\n' for key, value in head.items())
    return f'{{\n{lines} "results": [\n{results}\n ]\n}}\n'


def read_run(path: Path) -> Run:
    """Read a result file, or pytest-benchmark's JSON. Raises BadFileError."""
    stored = read_stored(path)
    return replace(stored.run, results=tuple(decode_result(path, raw) for raw in stored.results.values()))


def read_stored(path: Path) -> StoredRun:
    document = read_json_object(path, MAX_FILE_BYTES)
    if "format" not in document and isinstance(document.get("benchmarks"), list):
        document = from_pytest_benchmark(path, document)
    check_format(path, document, "result file", FORMAT)
    hardware, results = document.get("hardware"), document.get("results")
    if not isinstance(hardware, dict) or not isinstance(results, list):
        raise BadFileError(path, 'is not a result file: it needs "hardware" and "results"')
    if not all(isinstance(one, dict) and isinstance(one.get("id"), str) for one in results):
        raise BadFileError(path, 'is damaged: a result has no "id"')
    run = decode(path, document | {"hardware": _NO_HARDWARE | hardware, "results": []}, Run)
    _check_time(path, run.time)
    # Each of these was once stored in only one of its two places.
    if "os_version" not in hardware and "macOS" in run.versions:
        run = replace(run, hardware=replace(run.hardware, os_version=run.versions["macOS"]))
    if run.hardware.mlx_version:
        run.versions.setdefault("MLX", run.hardware.mlx_version)
    return StoredRun(path, run, {one["id"]: one for one in results})


def decode_result(path: Path, raw: object) -> Result:
    result = decode(path, raw, Result)
    anchor = result.anchor
    for time in (result.seconds, *result.samples, anchor.seconds if anchor else None):
        if time is not None and not _LEAST_SECONDS < time < _MOST_SECONDS:
            raise BadFileError(
                path, f"is damaged: {result.id!r:.80} has a time that is zero, negative or out of range"
            )
    for work in (result.work, anchor and anchor.work):
        if work and min(work.operations, work.flops, work.bytes, work.waits) < 0:
            raise BadFileError(path, f"is damaged: {result.id!r:.80} has a count that is out of range")
    return upgrade(result)


def write_acceptance(history: Path, ids: tuple[str, ...], reason: str) -> Path:
    time = now()
    name = f"{re.sub(r'[-:]', '', time[:19])}-{uuid.uuid4().hex[:12]}"
    path = history / ACCEPTED / f"{name}.json"
    document = {"format": FORMAT, **vars(Acceptance(name, ids, reason, time))}
    write_atomically(path, json.dumps(document, indent=1) + "\n")
    return path


def read_acceptance(path: Path) -> Acceptance:
    document = read_json_object(path, MIB)
    check_format(path, document, "acceptance file", FORMAT)
    acceptance = decode(path, {"name": path.stem} | document, Acceptance)
    _check_time(path, acceptance.time)
    return acceptance


def _check_time(path: Path, time: str | None) -> None:
    try:
        parse_time(time)
    except ValueError as error:
        raise BadFileError(path, f"is damaged: {error}") from None
