"""The contract with pytest-benchmark: its own flags work on what we hand over."""

import json

import pytest

from tests.projects import QUICK

SOURCE = """
    @pytest.mark.benchmark(group="sums", min_rounds=33)
    @pytest.mark.mlx_benchmark(bytes=48)
    def test_sum(mlx_benchmark, benchmark):
        benchmark.extra_info["note"] = "mine"
        a = mx.ones(4)
        mlx_benchmark(lambda: a + a)

    def test_plain():
        pass
"""


def test_its_json_holds_our_samples_and_the_users_options(project):
    project.write(SOURCE)
    ours = project.bench("--benchmark-json=theirs.json").results["test_sum"]
    [theirs] = json.loads((project.path / "theirs.json").read_text())["benchmarks"]
    assert theirs["stats"]["median"] == pytest.approx(ours["seconds"])
    assert theirs["stats"]["iterations"] == ours["calls_per_sample"]
    assert theirs["stats"]["rounds"] == len(ours["samples"]) >= 33
    assert (theirs["group"], theirs["extra_info"]["note"]) == ("sums", "mine")
    assert theirs["extra_info"]["bandwidth_gbs"] == ours["bandwidth_gbs"]


def test_save_compare_and_histogram(project):
    project.write(SOURCE.replace("bytes=48", ""))
    project.run(*QUICK, "--benchmark-save=first").assert_outcomes(passed=2)
    outcome = project.run(*QUICK, "--benchmark-compare", "--benchmark-histogram=chart")
    outcome.stdout.fnmatch_lines_random(["test_sum (0001_first)*", "test_sum (NOW)*"])
    assert (project.path / "chart-sums.svg").exists()


@pytest.mark.parametrize(
    ("flags", "outcomes", "timed"),
    [
        ([], {"passed": 2}, False),
        (["--benchmark-skip"], {"passed": 1, "skipped": 1}, False),
        (["--benchmark-only"], {"passed": 1, "skipped": 1}, True),
        (["--benchmark-disable", "--benchmark-enable"], {"passed": 2}, True),
    ],
)
def test_its_switches_decide_what_is_timed(project, flags, outcomes, timed):
    project.write(SOURCE.replace("bytes=48", ""))
    outcome = project.record("--benchmark-max-time=0.01", *flags)
    outcome.assert_outcomes(**outcomes, warnings=0)
    assert bool(outcome.results) is timed


def test_its_wide_table_is_shown_only_for_its_own_benchmarks(project):
    project.pytester.makeini("[pytest]\naddopts = --mlx-bench --mlx-suite=off --benchmark-max-time=0.01")
    project.write(
        SOURCE.replace("bytes=48", "") + "\n    def test_theirs(benchmark):\n        benchmark(int)\n"
    )
    project.run("-k", "test_sum").stdout.no_fnmatch_line("Name (time in*")
    project.run().stdout.fnmatch_lines(["Name (time in*"])
