"""What the plugin costs: when unused, with a long history, and for the whole suite."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from runs import bench, run_pytest

from pytest_mlx.analysis.baseline import find_baseline
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results.history import History, file_name
from pytest_mlx.results.result_file import dump_run, read_run

PAIRS = 80
# A thread samples what MLX holds, cached buffers included.
WATCH_MEMORY = """
import threading, time, mlx.core as mx
most = 0
def watch():
    global most
    while True:
        most = max(most, mx.get_active_memory() + mx.get_cache_memory())
        time.sleep(0.005)
threading.Thread(target=watch, daemon=True).start()
def pytest_unconfigure():
    print("most bytes", most)
"""


def seconds_of(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def unused(folder: Path) -> None:
    (folder / "test_plain.py").write_text("def test_plain():\n    assert [1] + [2] == [1, 2]\n")
    # As installed: found by its entry point, with its bytecode cached.
    names = ["PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH"]
    usual = dict.fromkeys(names, "")
    runs = [partial(run_pytest, folder, "-p", f"no:{name}", **usual) for name in ("nothing", "mlx")]
    times = [[seconds_of(run) for run in runs] for _ in range(PAIRS)]
    # The machine's moods are larger than the difference, so the fastest runs are compared.
    loaded, bare = map(min, zip(*times, strict=True))
    added = loaded - bare
    print(f"unused: adds {added * 1e3:.1f} ms to {bare * 1e3:.0f} ms; target 10 ms")


def suite(folder: Path) -> None:
    print(f"suite: {seconds_of(lambda: bench(folder)):.1f} s from start to exit; target 20 s")
    hardware = json.loads((folder / "result.json").read_text())["hardware"]
    (folder / "conftest.py").write_text(WATCH_MEMORY)
    most = int(run_pytest(folder, "--mlx-bench").stdout.split()[-1]) / 2**30
    total = hardware["gpu_memory_gb"] or hardware["total_memory_gb"]
    print(f"suite: MLX held at most {most:.2f} of {total:.1f} GiB, {most / total:.0%}; target 25%")


def history(folder: Path) -> None:
    bench(folder)
    run, runs = read_run(folder / "result.json"), folder / "history"
    runs.mkdir()
    written = 0
    for count in (1_000, 10_000):
        for index in range(written, count):
            copy = replace(run, time=(datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=index)).isoformat())
            (runs / file_name(copy)).write_text(dump_run(copy))
        written = count

        def consult() -> None:
            stored = History(runs, machine_key(run.hardware), print)
            for result in (*run.results, replace(run.results[0], id="a new benchmark")):
                find_baseline(stored.past(result))

        command = [sys.executable, "-m", "pytest_mlx", "history", runs]
        listing = seconds_of(partial(subprocess.run, command, check=True, capture_output=True))
        print(f"{count} runs: {seconds_of(consult):.2f} s a run (target 1 s); `history` {listing:.1f} s")


def main() -> None:
    parts = {"unused": unused, "suite": suite, "history": history}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder))


if __name__ == "__main__":
    main()
