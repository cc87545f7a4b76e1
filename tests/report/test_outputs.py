"""The files, the job summary and the annotations of one run."""

from dataclasses import replace
from urllib.parse import unquote

import pytest

from pytest_mlx.options import get_options
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.outputs import MAX_SUMMARY_BYTES, annotations, write_reports
from pytest_mlx.results.records import Finding
from pytest_mlx.results.result_file import dump_run


@pytest.fixture
def write(pytester):
    def write_with(run, *flags, **environ):
        echoed = []
        options = get_options(pytester.parseconfig(*flags))
        return write_reports(run, options, environ, echoed.append), echoed

    return write_with


def test_the_summary_is_appended_to_and_only_when_benchmarking(write, run, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("earlier")
    write(run, "--mlx-simulate=M1", GITHUB_STEP_SUMMARY=str(summary))
    assert summary.read_text() == "earlier"
    write(run, "--mlx-bench", GITHUB_STEP_SUMMARY=str(summary))
    assert summary.read_text().startswith("earlier\n\n## MLX on M3 Max")


@pytest.mark.parametrize("room", [0, 30, 500])
def test_the_summary_stays_within_githubs_limit(write, run, tmp_path, room):
    summary = tmp_path / "summary.md"
    summary.write_text("x" * (MAX_SUMMARY_BYTES - room))
    write(run, "--mlx-bench", GITHUB_STEP_SUMMARY=str(summary))
    assert summary.stat().st_size <= MAX_SUMMARY_BYTES
    assert ("test_slowed" in summary.read_text()) == (room == 500)


def test_one_unwritable_file_does_not_cost_the_others(write, run, pytester):
    pytester.mkdir("taken")
    errors, _ = write(run, "--mlx-markdown=taken", "--mlx-html=new/report.html")
    assert errors == [f"{pytester.path / 'taken'}: cannot be written (Is a directory)"]
    assert "test_slowed" in (pytester.path / "new/report.html").read_text(encoding="utf-8")


def test_the_page_has_the_history_and_counts_a_saved_run_once(write, run, pytester):
    history = pytester.mkdir(".mlx-bench")
    (history / "old.json").write_text(dump_run(replace(run, time="2026-01-01T00:00:00+00:00")))
    (history / "saved.json").write_text(dump_run(run))
    (history / "cut.json").write_text("{")
    assert write(run, "--mlx-html=report.html") == ([], [])
    page = (pytester.path / "report.html").read_text(encoding="utf-8")
    assert "<dt>Runs</dt><dd>2</dd>" in page
    assert "cut.json: is not valid JSON" in page


def test_a_regression_is_annotated_on_its_line_under_github_actions_only(write, run):
    assert write(run, "--mlx-bench") == ([], [])
    _, (command,) = write(run, "--mlx-bench", GITHUB_ACTIONS="true")
    assert command.startswith("::error file=tests/test_model.py,line=12,title=Slower (+50")
    assert "::tests/test_model.py::test_slowed%0Aslower: +50.0%25" in command


def test_an_expected_failure_is_a_warning_and_a_built_in_has_no_file(run):
    result = replace(
        run.results[0], outcome="xfailed", findings=(Finding("peak_memory", "larger", fails=True),)
    )
    (command,) = annotations(replace(run, results=(result,)))
    assert command.startswith("::warning title=Larger memory%2C expected to fail::")


def test_names_stay_text_in_annotations(awkward_run):
    results = tuple(replace(one, file="a,line=1::b\n.py") for one in awkward_run.results)
    commands = "\n".join(annotations(replace(awkward_run, results=results))).splitlines()
    for command, result in zip(commands, results, strict=True):
        _, head, message = command.split("::", 2)
        properties = dict(pair.split("=", 1) for pair in head.removeprefix("error ").split(","))
        assert (unquote(properties["file"]), properties["line"]) == (r"a,line=1::b\n.py", "12")
        assert command.isprintable()
        assert unquote(message).split("\n")[0] == one_line(result.id)


def test_a_real_run_writes_every_report(pytester, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "summary.md"))
    pytester.makepyfile(
        test_real="""
        import mlx.core as mx, pytest

        @pytest.mark.mlx_benchmark(bytes=3 * 2**20, max_memory=1000)
        def test_add(mlx_benchmark):
            mlx_benchmark(mx.add, mx.arange(2.0**18), mx.arange(2.0**18))
        """
    )
    result = pytester.runpytest_subprocess(
        "--mlx-bench", "--mlx-suite=off", "--mlx-markdown=r.md", "--mlx-html=r.html"
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["::error file=test_real.py,line=3,title=Failed::test_real.py::test_add%0A*"])
    assert (pytester.path / "summary.md").read_text() == (pytester.path / "r.md").read_text()
    for name in ("r.md", "r.html"):
        assert "test_real.py::test_add" in (pytester.path / name).read_text(encoding="utf-8")
