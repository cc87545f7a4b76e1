"""Runs from the files and folders that people name on the command line."""

from collections.abc import Iterable
from pathlib import Path

from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results.history import Warn, regular_file, walk
from pytest_mlx.results.pytest_benchmark_import import from_pytest_benchmark, is_pytest_benchmark
from pytest_mlx.results.records import Run
from pytest_mlx.results.result_file import MAX_FILE_BYTES, decode_run, parse_time
from vllm_mlx.json_file import BadFileError, read_json_object


def load_run(path: Path) -> Run:
    """A result file, or pytest-benchmark's JSON. Raises BadFileError."""
    document = read_json_object(path, MAX_FILE_BYTES)
    return (
        from_pytest_benchmark(path, document) if is_pytest_benchmark(document) else decode_run(path, document)
    )


def load_runs(paths: Iterable[Path], warn: Warn) -> list[Run]:
    """The oldest first, and a copied run once. A bad file raises if it was named, and warns in a folder."""
    runs: list[Run] = []
    for path in paths:
        if not path.is_dir():
            runs.append(load_run(path))
            continue
        for file in (Path(parent, name) for parent, name, accepted in walk(path, warn) if not accepted):
            try:
                runs.append(load_run(regular_file(file)))
            except BadFileError as error:
                warn(f"{error}; skipped")
    distinct = {
        (run.time or index, machine_key(run.hardware), *((one.id, one.seconds) for one in run.results)): run
        for index, run in enumerate(runs)
    }
    return sorted(distinct.values(), key=lambda run: parse_time(run.time))
