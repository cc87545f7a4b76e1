"""The gate in real runs. A stored run is made a thousand times as fast, so no verdict depends on noise."""

import json
import os
import xml.etree.ElementTree as ET

import pytest

from pytest_mlx.cli import main
from tests.projects import QUICK

SOURCE = """
    def test_it(mlx_benchmark):
        mlx_benchmark(mx.ones, 4)
"""
PATIENT = "--mlx-tolerance=900"


def stored(project):
    return sorted(project.path.glob(".mlx-bench/*.json"))


def save_a_fast_past(project):
    project.bench("--mlx-save")
    [path] = stored(project)
    document = json.loads(path.read_text())
    for result in document["results"]:
        result["seconds"] /= 1000
    path.write_text(json.dumps(document))


@pytest.mark.quick
def test_a_regression_is_an_ordinary_failure_until_it_is_accepted(project):
    project.write(SOURCE + "\n    def test_other():\n        pass")
    save_a_fast_past(project)
    outcome = project.bench(PATIENT, "--mlx-save", "--junitxml=junit.xml")
    assert outcome.ret == pytest.ExitCode.TESTS_FAILED
    [failure] = ET.parse(project.path / "junit.xml").iter("failure")
    assert failure.text.startswith("slower: +")
    project.bench(PATIENT, "--lf").assert_outcomes(failed=1)

    assert main(["accept", "--from=result.json", "--reason=on purpose"]) == 0
    assert project.bench(PATIENT, "--mlx-save").results["test_it"]["verdict"] == "new"
    assert project.bench(PATIENT).results["test_it"]["change"]["baseline_runs"] == 1
    assert len(stored(project)) == 3


def test_xfail_and_a_tests_own_tolerance(project):
    project.write("""
        @pytest.mark.xfail(reason="known")
        def test_known(mlx_benchmark):
            mlx_benchmark(mx.ones, 4)

        @pytest.mark.mlx_benchmark(tolerance=1e6)
        def test_tolerant(mlx_benchmark):
            mlx_benchmark(mx.ones, 4)
    """)
    save_a_fast_past(project)
    outcome = project.bench()
    outcome.assert_outcomes(xfailed=1, passed=1)
    assert outcome.results["test_known"]["outcome"] == "xfailed"


def test_a_wider_tolerance_in_the_ini_file_or_a_skipped_file_is_named(project):
    source = "def test_it(mlx_benchmark):\n    mlx_benchmark(mx.exp, mx.ones({}))"
    grown = "def test_it(mlx_benchmark):\n    x = mx.ones({})\n    mlx_benchmark(lambda: mx.exp(x))"
    project.write(grown.format(2**16))
    project.write(source.format(4), "test_other.py")
    project.record("--mlx-count-only", "--mlx-save")
    project.write(grown.format(2**17))
    project.write("pytest.importorskip('nothing_of_the_kind')\n" + source.format(4), "test_other.py")
    (project.path / "pytest.ini").write_text("[pytest]\nmlx_tolerance = 500")
    widened = project.record("--mlx-count-only")
    assert "the baseline's 5.0% applies" in widened.results["test_it"]["failure"]
    widened.stdout.fnmatch_lines(["skipped: test_other.py::test_it"])
    project.record("--mlx-count-only", "--mlx-tolerance=500").assert_outcomes(passed=1, skipped=1)


def test_an_inserted_case_does_not_inherit_anothers_numbers(project):
    source = """
        @pytest.mark.parametrize("shape", {})
        def test_it(mlx_benchmark, shape):
            mlx_benchmark(mx.ones, shape)
    """
    project.write(source.format([(2, 2)]))
    save_a_fast_past(project)
    project.write(source.format([(8, 8), (2, 2)]))
    assert project.bench().results["test_it[shape0]"]["verdict"] == "new"


def test_what_vanished_is_listed_but_not_what_was_deselected(project):
    source = """
        class TestGroup:
            def test_{}(self, mlx_benchmark):
                mlx_benchmark(mx.ones, 4)

        def test_kept(mlx_benchmark):
            mlx_benchmark(mx.ones, 4)
    """
    project.write(source.format("old"))
    project.write(SOURCE, "test_other.py")
    project.bench("--mlx-save")
    for selection in (["-k", "kept"], ["test_it.py::test_kept"], ["test_other.py"]):
        assert project.bench(PATIENT, *selection).document["vanished"] == []
    project.write(source.format("renamed"))
    (project.path / "test_other.py").unlink()
    outcome = project.bench(PATIENT, "--mlx-save")
    outcome.stdout.fnmatch_lines(
        ["dropped: test_it.py::TestGroup::test_old", "dropped: test_other.py::test_it"]
    )
    assert project.bench(PATIENT).document["vanished"] == []


def test_a_kill_keeps_the_finished_results(project):
    project.write(SOURCE + "\n    def test_killed():\n        os.kill(os.getpid(), 9)")
    outcome = project.bench("--mlx-save")
    assert (outcome.ret, list(outcome.results), outcome.document["complete"]) == (-9, ["test_it"], False)
    assert [json.loads(path.read_text()) for path in stored(project)] == [outcome.document]


def test_a_failed_teardown_keeps_a_result_out_of_the_baseline(project):
    project.write("""
        @pytest.fixture
        def fragile():
            yield
            raise RuntimeError

        def test_it(mlx_benchmark, fragile):
            mlx_benchmark(mx.ones, 4)
    """)
    assert project.bench("--mlx-save").results["test_it"]["outcome"] == "failed"
    assert project.bench().results["test_it"]["verdict"] == "new"


def test_odd_extra_info_and_stray_files_harm_nothing(project):
    project.write("""
        def test_it(mlx_benchmark, benchmark):
            benchmark.extra_info[1, 2] = float("nan")
            mlx_benchmark(mx.ones, 4)
    """)
    (project.path / ".mlx-bench").mkdir()
    (project.path / ".mlx-bench" / "notes.txt").write_text("hello")
    outcome = project.bench("-W", "error")
    assert (outcome.ret, list(outcome.results)) == (0, ["test_it"])
    assert "notes.txt" in outcome.stdout.str()


def test_a_history_that_cannot_be_written_any_more_fails_the_run_but_keeps_the_report(project):
    project.write(SOURCE + "        os.rmdir('.mlx-bench'); open('.mlx-bench', 'w').close()")
    outcome = project.bench("--mlx-save")
    assert (outcome.ret, list(outcome.results)) == (pytest.ExitCode.USAGE_ERROR, ["test_it"])
    outcome.stdout.fnmatch_lines(["ERROR: cannot write *.mlx-bench*"])
    outcome.stdout.no_fnmatch_line("saved to*")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_history_is_compared_with_and_refuses_a_save(project):
    project.write(SOURCE)
    save_a_fast_past(project)
    (project.path / ".mlx-bench").chmod(0o555)
    assert project.bench().results["test_it"]["verdict"] == "slower"
    project.run(*QUICK, "--mlx-save").stderr.fnmatch_lines(["*--mlx-history: cannot write*"])


def test_the_suite_has_the_same_gate_and_selecting_changes_no_interval(project):
    project.write(SOURCE)
    both = ("--mlx-suite=on", "-k", "latency or test_it")
    project.bench(*both, "--mlx-save")
    [path] = stored(project)
    document = json.loads(path.read_text())
    document["results"][0]["seconds"] /= 1000
    path.write_text(json.dumps(document))
    found = [project.bench(*one).results["test_dispatch[latency]"] for one in (both, (*both[:2], "latency"))]
    assert [(one["verdict"], one["control_seconds"]) for one in found] == [("slower", {})] * 2
    first, second = ((1 + one["change"]["high"]) / (1 + one["change"]["low"]) for one in found)
    assert first == pytest.approx(second)
