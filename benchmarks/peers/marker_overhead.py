"""What detection and 10,000 marked tests cost, beside the same tests unmarked and with pytest's skipif.

Run: python benchmarks/peers/marker_overhead.py [--rounds=5]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES, TESTS_PER_FILE = 100, 100
# Every condition holds on any machine, so that each variant runs the same empty tests.
VARIANTS = {
    "unmarked": "",
    "skipif": '@pytest.mark.skipif(False, reason="too little memory")',
    "requires_memory": "@pytest.mark.requires_memory(1)",
}
DETECT = (
    "import time; start = time.perf_counter(); from vllm_mlx.hardware import detect_hardware;"
    "detect_hardware(); print(time.perf_counter() - start)"
)


def write_project(folder: Path, decorator: str) -> None:
    folder.mkdir()
    tests = "".join(f"{decorator}\ndef test_{number}(): pass\n" for number in range(TESTS_PER_FILE))
    for number in range(FILES):
        (folder / f"test_{number}.py").write_text("import pytest\n" + tests)


def time_pytest(folder: Path) -> float:
    # Other installed plugins would lengthen the run, and so flatter the ratio.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_mlx.plugin"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    if f"{FILES * TESTS_PER_FILE} passed" not in done.stdout:
        sys.exit(f"not every test ran:\n{done.stdout[-500:]}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    detections = [float(subprocess.check_output([sys.executable, "-c", DETECT])) for _ in range(rounds)]
    print(f"detection, imports included: {statistics.median(detections):.3f} s (target: under 0.3 s)")

    times: dict[str, list[float]] = {name: [] for name in VARIANTS}
    with tempfile.TemporaryDirectory() as root:
        for name, decorator in VARIANTS.items():
            write_project(Path(root, name), decorator)
            time_pytest(Path(root, name))  # compiles the files
        for turn in range(rounds):
            for name in list(VARIANTS)[:: -1 if turn % 2 else 1]:
                times[name].append(time_pytest(Path(root, name)))

    for name, seconds in times.items():
        ratios = [one / base for one, base in zip(seconds, times["unmarked"], strict=True)]
        print(
            f"{name:<16}{statistics.median(seconds):6.2f} s, {statistics.median(ratios):.3f} times unmarked "
            f"(rounds: {min(ratios):.3f} to {max(ratios):.3f})"
        )
    print("target: requires_memory under 1.05")


if __name__ == "__main__":
    main()
