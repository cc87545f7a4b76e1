import math
import random
from dataclasses import replace

import pytest

from pytest_mlx.analysis.baseline import Baseline, Past
from pytest_mlx.analysis.suite_noise import suite_spread
from pytest_mlx.analysis.verdicts import Rules, judge
from pytest_mlx.cli import main
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.results.history import History, file_name
from pytest_mlx.results.result_file import dump_run
from tests.analysis.series import MAC, result, run


def kernel(name, seconds=1.0, **fields):
    return result(seconds, **{"id": f"mlx-suite::{name}", "kind": "bandwidth", "spread": 0.0} | fields)


def suite(index, seconds=1.0, mlx="0.32.5", **fields):
    return run(index, *(kernel(name, seconds, **fields) for name in "abc"), mlx=mlx)


def noisy_runs(sigma, count=10, seed=0):
    """The kernel "lucky" takes the same time in every run."""
    noise = random.Random(seed)
    return [
        run(index, kernel("lucky"), *(kernel(name, math.exp(noise.gauss(0, sigma))) for name in range(15)))
        for index in range(count)
    ]


@pytest.mark.parametrize("sigma", [0.002, 0.1])
@pytest.mark.parametrize("seed", range(5))
def test_the_spread_is_that_of_the_kernels_together(sigma, seed):
    assert suite_spread(noisy_runs(sigma, seed=seed), "gpu") == pytest.approx(sigma, rel=0.35)


@pytest.mark.parametrize(
    "other",
    [
        {"verdict": "slower"},
        {"mlx": "0.33.0"},
        {"workload": {"bytes": "2"}},
        {"device": "cpu"},
        {"kind": None},
    ],
)
def test_what_is_not_the_machine_is_not_noise(other):
    assert suite_spread([suite(1, 2.0), suite(0)], "gpu") > 0.5
    assert suite_spread([suite(1, 2.0, **other), suite(0)], "gpu") == 0


def test_an_inconclusive_run_is_noise_although_no_baseline_has_it():
    assert suite_spread([suite(1, 1.1, verdict="inconclusive"), suite(0)], "gpu") == pytest.approx(
        0.1, rel=0.01
    )


def test_copies_and_runs_without_the_suite_change_nothing():
    runs = noisy_runs(0.1, count=4)
    mixed = [one for each in runs for one in (each, each, replace(each, results=(result(),)))]
    assert suite_spread(mixed, "gpu") == suite_spread(runs, "gpu")


def test_old_noise_is_forgotten():
    assert suite_spread([*(suite(index) for index in range(50, 40, -1)), *noisy_runs(0.1, 40)], "gpu") == 0


def test_the_rounds_of_a_single_run_stand_in():
    assert suite_spread([suite(0, spread=0.06745)], "gpu") == pytest.approx(0.1, rel=0.01)
    assert suite_spread([], "gpu") == 0


@pytest.mark.parametrize(
    ("kind", "spread", "seconds", "verdict"),
    [
        ("matmul", 0.002, 1.1, "slower"),
        ("matmul", 0.08, 1.3, "inconclusive"),
        ("matmul", 0.08, 0.8, "same"),
        ("matmul", 0.08, 2.0, "slower"),
        (None, 0.08, 1.1, "slower"),
    ],
)
def test_a_kernel_whose_own_runs_agree_must_still_beat_the_suites_noise(kind, spread, seconds, verdict):
    baseline = Baseline(tuple(Past(result(kind=kind), run(index)) for index in range(5)))
    rules = Rules(0.05, 16, {"MLX": "0.32.5"}, suite_spread=spread)
    found = judge(result(seconds, kind=kind), baseline, rules).result
    assert found.verdict == verdict
    assert (found.change.low > 0) == (verdict == "slower")


@pytest.mark.parametrize(("sigma", "status"), [(0.002, 1), (0.1, 0)])
def test_stored_runs_give_the_spread_to_a_run_and_to_compare(tmp_path, sigma, status):
    history, new, runs = tmp_path / "history", tmp_path / "new.json", noisy_runs(sigma)
    history.mkdir()
    for one in runs:
        (history / file_name(one)).write_text(dump_run(one))
    stored = History(history, machine_key(MAC), pytest.fail).suite_runs()
    assert suite_spread(stored, "gpu") == pytest.approx(suite_spread(runs, "gpu"))
    new.write_text(dump_run(run(11, kernel("lucky", 1.25))))
    assert main(["compare", str(history), str(new)]) == status
