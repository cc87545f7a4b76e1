"""What the plugin costs: when unused, with a long history, and for the whole suite."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from runs import bench, run_pytest

from pytest_mlx.judge.baseline import find_baseline
from pytest_mlx.results.history import file_name, open_history
from pytest_mlx.results.measurement import Measurement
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
    """10,000 runs of 100 benchmarks take 2 GB of disk."""
    results = bench(folder, "--mlx-suite=only", "-k", "latency")
    run, runs = read_run(folder / "result.json"), folder / "history"
    run = replace(run, results=tuple(replace(run.results[0], id=f"test_{name}") for name in range(100)))
    runs.mkdir()
    text = dump_run(run)
    for index in range(10_000):
        moment = (datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=index)).isoformat()
        (runs / file_name(replace(run, time=moment))).write_text(text.replace(run.time, moment))

    os.sync()  # or the disk would still be busy with them

    def consult() -> None:
        stored = open_history(runs, run, print)
        for result in run.results:
            now = Measurement(result.id, 0.05, result.device, result.workload, samples=result.samples)
            assert find_baseline(stored.past(result.id), (), now, run).timed

    print(f"finding 100 baselines, with {results[0]['rounds']} samples a result: {seconds_of(consult):.2f} s")
    for words in (
        ["export", "--format=bencher"],
        ["history"],
        ["report", f"--html={folder / 'report.html'}"],
    ):
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest_mlx", *words, runs], stdout=subprocess.DEVNULL
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            raise SystemExit(f"{words[0]} failed")
        mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"{words[0]}: {time.perf_counter() - start:.1f} s, {mib:.0f} MiB")


def main() -> None:
    parts = {"unused": unused, "suite": suite, "history": history}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder))


if __name__ == "__main__":
    main()
