"""How the HTML report copes with a made-up history of 1,000 runs of 100 benchmarks.

Run: python benchmarks/report_scale.py
"""

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_mlx.hardware import detect_hardware
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import dump_run

RUNS, BENCHMARKS, SAMPLES = 1000, 100, 20
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SWITCH_TREND = """async (index) => {
    const start = performance.now();
    document.querySelectorAll(".results button")[index].click();
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""


def write_history(folder: Path) -> None:
    noise, hardware, start = random.Random(0), detect_hardware(), datetime(2025, 1, 1, tzinfo=UTC)
    for number in range(RUNS):
        times = [0.002 * (1.1 if number > RUNS / 2 else 1) * noise.gauss(1, 0.01) for _ in range(BENCHMARKS)]
        results = (
            Result(f"test_{name}", one, "cpu", samples=(one,) * SAMPLES) for name, one in enumerate(times)
        )
        run = Run(
            hardware, tuple(results), (start + timedelta(hours=number)).isoformat(), f"{number:040x}"[::-1]
        )
        (folder / f"{number}.json").write_text(dump_run(run))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder, "report.html")
        write_history(Path(folder))
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pytest_mlx", "report", folder, f"--html={report}"], check=True)
        print(f"written in {time.perf_counter() - start:.1f} s, {report.stat().st_size / 1e6:.1f} MB")

        program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=program, args=FLAGS).new_page(offline=True)
        start = time.perf_counter()
        page.goto(report.as_uri())
        page.locator('[data-chart="trend"] .point').first.wait_for()
        print(f"opened in {time.perf_counter() - start:.1f} s")
        switches = [page.evaluate(SWITCH_TREND, index) for index in range(1, 11)]
        print(f"another trend in {statistics.median(switches):.0f} ms")


if __name__ == "__main__":
    main()
