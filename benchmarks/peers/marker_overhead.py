"""What detection and 10,000 marked tests cost, beside the same tests unmarked and with other markers.

Run: python benchmarks/peers/marker_overhead.py [--rounds=3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FILES, TESTS_PER_FILE = 100, 100
# Every condition holds on any machine, so that each variant runs the same empty tests.
VARIANTS = {
    "unmarked": "",
    "inert marker": "@pytest.mark.inert(1)",  # what pytest itself spends on any marker
    "skipif": '@pytest.mark.skipif(False, reason="too little memory")',
    "requires_memory": "@pytest.mark.requires_memory(1)",
}
DETECT = (
    "import time; start = time.perf_counter(); from pytest_mlx.hardware import detect_hardware;"
    "detect_hardware(); print(time.perf_counter() - start)"
)


def write_project(folder: Path, decorator: str) -> None:
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = inert\n")
    tests = "".join(f"{decorator}\ndef test_{number}(): pass\n" for number in range(TESTS_PER_FILE))
    for number in range(FILES):
        (folder / f"test_{number}.py").write_text("import pytest\n" + tests)


def time_together(root: Path) -> dict[str, float]:
    """CPU seconds of each variant, child processes included.

    One after another, the same run varies by 20% on a shared machine. Taking turns on one core, every
    variant meets the same noise.
    """
    # Other installed plugins would lengthen the run, and so flatter the ratio.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_mlx.plugin"]
    started = {}
    for name in VARIANTS:
        with (root / f"{name}.log").open("w") as log:
            started[name] = subprocess.Popen(command, cwd=root / name, env=environment, stdout=log)
    seconds = {}
    for name, process in started.items():
        before = os.times()
        process.wait()
        after = os.times()
        seconds[name] = (
            after.children_user + after.children_system - before.children_user - before.children_system
        )
        if f"{FILES * TESTS_PER_FILE} passed" not in (root / f"{name}.log").read_text():
            sys.exit(f"not every test of {name} passed")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    detections = [float(subprocess.check_output([sys.executable, "-c", DETECT])) for _ in range(rounds)]
    print(f"detection, imports included: {statistics.median(detections):.3f} s (target: under 0.3 s)")

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as root:
        for name, decorator in VARIANTS.items():
            write_project(Path(root, name), decorator)
        time_together(Path(root))  # compiles the files
        timings = [time_together(Path(root)) for _ in range(rounds)]

    for name in VARIANTS:
        print(f"{name:<16}{statistics.median(timing[name] for timing in timings):6.2f} s", end="")
        for base in ("unmarked", "inert marker"):
            ratio = statistics.median(timing[name] / timing[base] for timing in timings)
            print(f"   {ratio:.3f} times {base}", end="")
        print()
    print("target: requires_memory under 1.05")


if __name__ == "__main__":
    main()
