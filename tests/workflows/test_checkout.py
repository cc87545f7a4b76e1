"""`pytest --mlx-bench` in a checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def collected_folders(*arguments):
    command = [sys.executable, "-m", "pytest", "--mlx-bench", "--collect-only", "-q", *arguments]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {Path(line.partition("::")[0]).parts[0] for line in output.splitlines() if "::" in line}


def test_it_leaves_out_the_tests_that_need_the_dev_extra_unless_they_are_named():
    assert collected_folders() == {"mlx-suite", "examples"}
    assert collected_folders("tests/test_values.py") == {"mlx-suite", "tests"}
