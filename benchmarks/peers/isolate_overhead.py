"""What --mlx-isolate adds to a test: runs of empty tests with and without it, in turns."""

import re
import statistics
import tempfile
from pathlib import Path

from runs import run_pytest

TESTS, PAIRS = 2000, 3
CONFTEST = """
import time
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    start = time.perf_counter()
    outcome = yield
    print(f"loop took {time.perf_counter() - start}")
    return outcome
"""


def milliseconds_a_test(folder: Path, *flags: str) -> float:
    return float(re.findall(r"loop took (\S+)", run_pytest(folder, *flags).stdout)[0]) / TESTS * 1e3


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(CONFTEST)
        (folder / "test_it.py").write_text("".join(f"def test_{one}(): pass\n" for one in range(TESTS)))
        pairs = [
            (milliseconds_a_test(folder), milliseconds_a_test(folder, "--mlx-isolate")) for _ in range(PAIRS)
        ]
    added = statistics.median(isolated - plain for plain, isolated in pairs)
    ratio = statistics.median(isolated / plain for plain, isolated in pairs)
    print(f"--mlx-isolate adds {added:.2f} ms a test: {ratio:.2f} times an empty test's time")


if __name__ == "__main__":
    main()
