"""What happens to the calls of a paired run: rates, errors, profiles, their number, and shared resources."""

from collections import Counter

import pytest

from tests.paired.sources import AGAINST, FAST, SLOW, STEP

TESTS = """
import itertools

def test_rates(mlx_benchmark):
    rates = {"prompt": lambda out: 1000.0, "decode": lambda out: model.DECODE_RATE}
    mlx_benchmark.configure(rates=rates | model.NEW_RATES, items=(32, "images"), tolerance=10_000)
    mlx_benchmark(lambda x: (model.pause(0.002), x + 1), mx.ones(4096))

def test_late_error(mlx_benchmark):
    def call():
        if model.DECODE_RATE < 1 and any(frame.name == "_take_turns" for frame in traceback.extract_stack()):
            raise ValueError("the KV cache is full")
        return mx.ones(4096) + 1
    mlx_benchmark(call)
"""


def test_rates_are_judged_and_an_error_in_a_turn_fails_only_its_test(project, git):
    git.commit(
        {
            "model.py": f"{FAST}DECODE_RATE, NEW_RATES = 500.0, {{}}",
            "test_it.py": f"import traceback\n{STEP}{TESTS}",
        }
    )
    git.write({"model.py": f"{SLOW}DECODE_RATE, NEW_RATES = 0.5, {{'added': lambda out: 1.0}}"})
    run = project.bench(*AGAINST, "--mlx-profile")
    assert {name: one["verdict"] for name, one in run.results.items()} == {
        "test_step": "slower",
        "test_rates": "same",
        "test_rates::prompt": "same",
        "test_rates::decode": "slower",
        "test_rates::added": "new",
        "test_late_error": None,
    }
    call, decode = run.results["test_rates"], run.results["test_rates::decode"]
    assert call["items_per_second"] == pytest.approx(32 / call["seconds"], rel=1e-3)
    assert (decode["items_per_second"], 1 / decode["against"]["seconds"]) == pytest.approx((0.5, 500))
    step = run.results["test_step"]
    assert step["profile"]["python_seconds"] > step["against"]["profile"]["python_seconds"]
    assert [cause["kind"] for cause in step["causes"]] == ["python"]
    run.assert_outcomes(failed=3)
    run.stdout.fnmatch_lines(["*model.py:*pause*"])
    run.stdout.fnmatch_lines(["*the change did not finish this benchmark*", "*the KV cache is full*"])


def test_a_slow_call_is_made_at_most_45_times(project, git, tmp_path):
    conftest = """
from pytest_mlx.measure import timing
from pytest_mlx.paired import turn_taker, turns
from pytest_mlx.profiling import functions

turn_taker.SLOW_CALL_SECONDS = turns.SLOW_CALL_SECONDS = timing._LONG_ROUND_SECONDS = 0.01
functions.repeated.__defaults__ = (0.01,)  # its time for further calls
"""
    library = """
import time
import mlx.core as mx

def step(x, waits):
    with open({log!r}, "a") as log:
        print(waits, file=log)
    for _ in range(waits):
        mx.eval(x := x + mx.ones({size}).sum())
    time.sleep(0.03)
    return x + 1
"""
    tests = """
import mlx.core as mx, model, pytest

@pytest.mark.parametrize("waits", [0, 8])  # by its count, only the second is long
def test_it(mlx_benchmark, waits):
    mlx_benchmark(model.step, mx.ones(4), waits)
"""
    log = str(tmp_path / "calls")
    git.commit(
        {"model.py": library.format(log=log, size=2**16), "conftest.py": conftest, "test_it.py": tests}
    )
    git.write({"model.py": library.format(log=log, size=2**18)})
    results = project.bench(*AGAINST, "--mlx-against-time=0", "--mlx-tolerance=5").results
    assert [one["memory_verdict"] for one in results.values()] == ["same", "larger"]
    assert max(Counter((tmp_path / "calls").read_text().split()).values()) <= 45


def test_a_fixture_that_holds_a_lock_needs_turns_by_process(project, git, tmp_path):
    conftest = f"""
import fcntl, pytest

@pytest.fixture(scope="session", autouse=True)
def lock():
    with open({str(tmp_path / "lock")!r}, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
"""
    git.commit({"model.py": FAST, "conftest.py": conftest, "test_it.py": STEP.replace(".step", ".repeat")})
    git.write({"model.py": SLOW})
    project.bench(*AGAINST).stdout.fnmatch_lines(["*BlockingIOError*", "*add --mlx-against-turns=process*"])
    result = project.bench(*AGAINST, "--mlx-count-only", "--mlx-against-turns=process").results["test_step"]
    assert result["work_verdict"] == "more"


def test_the_wait_for_the_other_side_is_not_a_tests_time(project, git):
    pytest.importorskip("pytest_timeout")
    loading = STEP.replace("    mlx_benchmark(", "    model.load()\n    mlx_benchmark(")
    # The change waits while the base loads, in the first pair only. The base's own limit is higher.
    slow_once = (
        "def load():\n    if not os.path.exists('loaded'):\n        open('loaded', 'w'), time.sleep(5)\n"
    )
    git.commit({"model.py": f"import os\n{FAST}{slow_once}", "test_it.py": loading})
    git.write({"model.py": f"{FAST}load = int", "pytest.ini": "[pytest]\ntimeout = 4"})
    assert project.bench(*AGAINST, "-p", "pytest_timeout").ret == pytest.ExitCode.OK
