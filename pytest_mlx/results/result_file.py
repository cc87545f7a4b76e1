"""The result file: a Run as JSON."""

import functools
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_mlx.results.codec import decode
from pytest_mlx.results.records import FORMAT, Result, Run
from vllm_mlx.hardware.info import UNKNOWN_CHIP
from vllm_mlx.json_file import MIB, BadFileError, check_format, read_json_object

MAX_FILE_BYTES = 64 * MIB
# Nothing real is outside these, and inside them no ratio or square of two times overflows.
_SECONDS = (1e-15, 1e9)
_LARGEST_LOG = 100


def dump_run(run: Run) -> str:
    """One line a key and a result: compact, yet readable in a diff."""
    dumps = functools.partial(json.dumps, allow_nan=False, default=vars)
    document = dict(vars(run))
    results = ",\n".join("  " + dumps(result) for result in document.pop("results"))
    head = {"format": FORMAT, "time": document.pop("time"), **document}
    lines = "".join(f' "{key}": {dumps(value)},\n' for key, value in head.items())
    return f'{{\n{lines} "results": [\n{results}\n ]\n}}\n'


def read_run(path: Path) -> Run:
    """Raises BadFileError, which names the file and the cause."""
    return decode_run(path, read_json_object(path, MAX_FILE_BYTES))


def decode_run(path: Path, document: dict[str, Any]) -> Run:
    check_result_file(path, document)
    hardware = {"chip_name": UNKNOWN_CHIP, **document["hardware"]}
    try:
        run = decode(Run, {**document, "hardware": hardware})
        parse_time(run.time)
        for result in run.results:
            check_times(result)
    except ValueError as error:
        raise BadFileError(path, f"is damaged: {error}") from None
    return run


def check_result_file(path: Path, document: dict[str, Any]) -> None:
    check_format(path, document, "result file", FORMAT)
    if not isinstance(document.get("hardware"), dict) or not isinstance(document.get("results"), list):
        raise BadFileError(path, 'is not a result file: it needs "hardware" and "results"')


def check_times(result: Result) -> None:
    times = [result.seconds, *result.samples, *result.control_seconds.values()]
    if result.anchor:
        times += [result.anchor.seconds, *result.anchor.control_seconds.values()]
    if any(len(pair) != 2 or max(map(abs, pair)) > _LARGEST_LOG for pair in result.control_response.values()):
        raise ValueError(f'{result.id!r:.80} has a "control_response" that is not two logarithms')
    if not _SECONDS[0] < min(times) <= max(times) < _SECONDS[1]:
        raise ValueError(f"{result.id!r:.80} has a time that is zero, negative or out of range")


def parse_time(text: str | None) -> datetime:
    """A run without a time sorts first."""
    moment = datetime.fromisoformat(text) if text else datetime.min
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
