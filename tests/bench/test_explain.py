"""--mlx-profile, and the lines that a failure names, as a user sees them."""

import json

import pytest

from pytest_mlx.measure.device import default_device_name

LIBRARY = """
import mlx.core as mx

def spellings():
    return {{i: str(i) for i in range({words})}}

def step(x):
    spellings()
    y = mx.exp(x)
    {planted}
    return y + 1
"""
TEST = """
import mlx.core as mx
from package.steps import step

def test_step(mlx_benchmark):
    mlx_benchmark(step, mx.ones((64, 256)))
"""
QUICK = ["--mlx-bench", "--mlx-suite=off", "--benchmark-max-time=0.02", "-opythonpath=src"]


@pytest.fixture
def run(pytester):
    def run(*arguments, words=1, planted=""):
        library = LIBRARY.format(words=words, planted=planted)
        pytester.makepyfile(**{"src/package/steps": library, "src/package/__init__": "", "test_a": TEST})
        outcome = pytester.runpytest_subprocess(*QUICK, "--mlx-json=run.json", *arguments)
        (result,) = json.loads((pytester.path / "run.json").read_text())["results"]
        return outcome, result

    return run


def test_a_failure_against_the_history_names_the_line_or_the_function(run, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    _, saved = run("--mlx-save")
    assert saved["profile"] is None

    outcome, _ = run("--mlx-count-only", f"--mlx-device={default_device_name()}", planted="y = mx.sort(y)")
    outcome.stdout.fnmatch_lines(
        ["*more work: +*", "*% more work at src/package/steps.py:9, in step", "*y = mx.sort(y)*new: 1 Sort"],
        consecutive=True,
    )
    outcome.stdout.fnmatch_lines(["::error file=src/package/steps.py,line=9,*"])

    outcome, result = run(words=300_000)
    assert result["verdict"] == "slower"
    outcome.stdout.fnmatch_lines(["*more Python at *steps.py:3, in spellings"])
    outcome.stdout.fnmatch_lines(["::error file=src/package/steps.py,line=3,*"])


def test_the_flag_needs_timing(pytester):
    outcome = pytester.runpytest_subprocess("--mlx-profile")
    outcome.stderr.fnmatch_lines(["*--mlx-profile needs --mlx-estimate, or --mlx-bench without*"])
