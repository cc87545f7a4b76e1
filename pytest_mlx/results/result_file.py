"""The result file: a Run as JSON."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_mlx.hardware.info import UNKNOWN_CHIP
from pytest_mlx.json_file import MIB, BadFileError, check_format, read_json_object
from pytest_mlx.results.codec import decode, encode
from pytest_mlx.results.pytest_benchmark_import import from_pytest_benchmark, is_pytest_benchmark
from pytest_mlx.results.records import FORMAT, Result, Run, parse_time

MAX_FILE_BYTES = 64 * MIB
# Nothing real is outside these, and inside them no ratio or square of two times overflows.
_SECONDS = (1e-15, 1e9)
_MAX_COUNT = 10**30
ENDING = "\n ]\n}\n"
_dumps = functools.partial(json.dumps, allow_nan=False, default=encode)


def dump_run(run: Run) -> str:
    """One line a key and a result: compact, yet readable in a diff."""
    document = dict(vars(run))
    results = ",\n".join(map(dump_result, document.pop("results")))
    head = {"format": FORMAT, "time": document.pop("time"), **document}
    lines = "".join(f' "{key}": {_dumps(value)},\n' for key, value in head.items())
    return f'{{\n{lines} "results": [\n{results}{ENDING}'


def dump_result(result: Result) -> str:
    return "  " + _dumps(result)


def read_run(path: Path) -> Run:
    """Read a result file of our own. Raises BadFileError, which names the file and the cause."""
    return decode_run(path, read_json_object(path, MAX_FILE_BYTES))


def read_document(path: Path) -> dict[str, Any]:
    """Parse a result file, or convert pytest-benchmark's JSON to one."""
    document = read_json_object(path, MAX_FILE_BYTES)
    return from_pytest_benchmark(path, document) if is_pytest_benchmark(document) else document


def decode_run(path: Path, document: dict[str, Any]) -> Run:
    run = decode_header(path, document)
    return replace(run, results=tuple(decode_result(path, one) for one in document["results"]))


def decode_header(path: Path, document: dict[str, Any]) -> Run:
    """Return the run without its results."""
    check_format(path, document, "result file", FORMAT)
    if not isinstance(document.get("hardware"), dict) or not isinstance(document.get("results"), list):
        raise BadFileError(path, 'is not a result file: it needs "hardware" and "results"')
    hardware = {"chip_name": UNKNOWN_CHIP, **document["hardware"]}
    try:
        run = decode(Run, {**document, "hardware": hardware, "results": []})
        parse_time(run.time)
    except ValueError as error:
        raise BadFileError(path, f"is damaged: {error}") from None
    if "os_version" not in hardware and "macOS" in run.versions:
        run = replace(run, hardware=replace(run.hardware, os_version=run.versions["macOS"]))
    if "MLX" not in run.versions and run.hardware.mlx_version:
        run = replace(run, versions={**run.versions, "MLX": run.hardware.mlx_version})
    return run


def decode_result(path: Path, raw: object) -> Result:
    try:
        result = decode(Result, raw)
    except ValueError as error:
        raise BadFileError(path, f'is damaged: "results": {error}') from None
    if isinstance(raw, dict) and "seconds" not in raw:  # an untimed result has null
        raise BadFileError(path, 'is damaged: "results": "seconds" is missing')
    times = [result.seconds, *result.samples, result.anchor.seconds if result.anchor else None]
    if not all(time is None or _SECONDS[0] < time < _SECONDS[1] for time in times):
        raise BadFileError(
            path, f"is damaged: {result.id!r:.80} has a time that is zero, negative or out of range"
        )
    for work in filter(None, [result.work, result.anchor.work if result.anchor else None]):
        rows = [(work.operations, work.flops, work.bytes, work.waits), *work.by_operation.values()]
        if not all(0 <= one < _MAX_COUNT for row in rows for one in row if isinstance(one, int)):
            raise BadFileError(path, f"is damaged: {result.id!r:.80} has a count that is out of range")
    return result
