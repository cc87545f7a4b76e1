"""Advice in a run's results and reports, as a user meets it."""

from pytest_mlx.report.markdown import Runner, render_comment, render_markdown
from pytest_mlx.results.result_file import read_run
from tests.paired.conftest import git  # noqa: F401
from tests.projects import HEADER

LIBRARY = """import mlx.core as mx
{gap}
def forward(x, w, v):
    x = x * mx.rsqrt(mx.square(x).mean(-1, keepdims=True))
    x = x @ {w}
    for _ in range({waits}):
        x.sum().item()
    return {last}
"""
BASE = LIBRARY.format(gap="", w="w", waits=0, last="x")
CHANGE = LIBRARY.format(gap="\n", w="v.astype(x.dtype)", waits=2, last="mx.compile(lambda x: -x)(x)")
TESTS = f"""{HEADER}
import library

def test_forward(mlx_benchmark):
    w = mx.ones((1024, 1024))
    mlx_benchmark(library.forward, mx.ones((4, 1024)), w, w.astype(mx.float16))
"""
COUNTED = ("--mlx-bench", "--mlx-suite=off", "--mlx-count-only")


def introduced(outcome):
    return {one["kind"]: one["introduced"] for one in outcome.results["test_forward"]["advice"]}


def comment(project):
    run = read_run(project.path / "result.json")
    return render_comment([Runner("bench", "0", run)], "abc", "https://example.invalid")


def test_a_first_run_shows_the_top_three_and_fails_nothing(project):
    project.write(TESTS)
    (project.path / "library.py").write_text(CHANGE)
    outcome = project.record(*COUNTED)
    outcome.assert_outcomes(passed=1)
    advice = outcome.results["test_forward"]["advice"]
    assert [one["kind"] for one in advice] == ["wait", "trace", "conversion", "norm"]
    markdown = render_markdown([read_run(project.path / "result.json")])
    for text in (outcome.stdout.str(), markdown):
        assert [f"{one['line']} (saves about" in text for one in advice] == [True, True, True, False]
    assert "Advice" not in comment(project)


def test_what_saves_under_2_percent_is_left_out(project):
    project.write(TESTS)
    (project.path / "library.py").write_text(LIBRARY.format(gap="", w="w", waits=8, last="x"))
    result = project.record("--mlx-estimate=M3 Max").results["test_forward"]
    assert [one["kind"] for one in result["work"]["advice"]] == ["wait", "norm"]
    assert [one["kind"] for one in result["advice"]] == ["wait"]


def test_a_comment_has_only_what_the_change_introduced(project, git):  # noqa: F811
    git.commit({"library.py": BASE, "test_it.py": TESTS})
    assert introduced(project.record(*COUNTED, "--mlx-save")) == {"norm": False}
    git.write({"library.py": CHANGE})
    for flags in (COUNTED, ("--mlx-count-only", "--mlx-against=main")):
        found = introduced(project.record(*flags))
        assert found == {"wait": True, "trace": True, "conversion": True, "norm": False}
        assert "Python waits here 2 times" in comment(project)
        assert "This norm" not in comment(project)
