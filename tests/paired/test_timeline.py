"""pytest-mlx timeline as a user runs it. The benchmarks are written after the commits."""

import pytest

from pytest_mlx.cli import main
from pytest_mlx.judge.trends import build_trends
from pytest_mlx.paired.commits import Commits
from pytest_mlx.results.sources import load_runs
from tests.paired.sources import FAST, SLOW, STEP
from tests.paired.test_bisect import SETTINGS
from tests.projects import HEADER

ONE_PRODUCT = "def layer(x):\n    return x @ x\n"
TWO_PRODUCTS = "def layer(x):\n    x = x @ x\n    return x @ x\n"
LAYER = f"""{HEADER}
import model

def test_layer(mlx_benchmark):
    mlx_benchmark(model.layer, mx.ones((64, 64)))

def test_unselected(mlx_benchmark):
    raise AssertionError
"""
WITH_A_RATE = STEP.replace("def test", '@pytest.mark.mlx_benchmark(rates={"decode": lambda _: 50})\ndef test')


def steps_in_files(git, name="test_layer"):
    trends = build_trends(load_runs([git.folder / ".mlx-timeline"], pytest.fail))
    (trend,) = (trend for trend in trends if trend.id.endswith(name))
    return trend, [(step.since, step.until) for step in reversed(trend.steps)]


def test_it_lists_steps_both_ways_and_goes_on_after_an_interrupt(git, leftovers, capsys, monkeypatch):
    first = git.commit({"model.py": ONE_PRODUCT})
    git("checkout", "-b", "topic")
    git.commit({"model.py": TWO_PRODUCTS})
    git("checkout", "main")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2001-01-01T00:00:00Z")  # before its parent
    git("merge", "--no-ff", "topic", "--message=Add a product")
    dearer = git("rev-parse", "HEAD").strip()
    broken = git.commit({"model.py": "not Python at all"})
    cheaper = git.commit({"model.py": ONE_PRODUCT}, "Drop it")
    git.write({"test_it.py": LAYER})
    command = ["timeline", f"{first}..", "-k", "layer", "test_it.py"]
    counted, count = [], Commits.count

    def count_or_interrupt(self, commit):
        counted.append(commit)
        if counted == [first, dearer, broken]:
            raise KeyboardInterrupt
        return count(self, commit)

    monkeypatch.setattr(Commits, "count", count_or_interrupt)
    assert main(command) == 130
    assert "Steps at 1 of 1 commits" in capsys.readouterr().out
    assert main(command) == 0
    assert counted == [first, dearer, broken, broken, cheaper]

    output, progress = capsys.readouterr()
    up, down, rest = output.split("\n\n")
    assert up.startswith(f"{dearer[:7]} Add a product\n  test_it.py::test_layer\n    more work")
    assert "1 more Matmul" in up
    assert "more work at model.py:" in up
    assert down.startswith(f"{cheaper[:7]} Drop it\n  test_it.py::test_layer\n    less work")
    assert f"could not tell this commit from {broken[:7]}" in down
    assert f"at {broken[:7]}: did not run: SyntaxError" in rest
    assert "work +0.0%" in rest
    assert f"[4/4] {cheaper[:7]} Drop it" in progress
    assert steps_in_files(git)[1] == [(first, dearer), (dearer, cheaper)]
    assert main(["report", ".mlx-timeline", f"--html={git.folder.parent / 'timeline.html'}"]) == 0
    assert git("status", "--porcelain") == "?? test_it.py\n"
    assert leftovers() == []

    # Another benchmark has other figures, and a commit that fails its test has none.
    git.write(
        {"test_it.py": LAYER.replace("64)))", "64)))\n    assert model.layer(mx.eye(2) * 2)[0, 0] == 4")}
    )
    command[1] = f"{first}..{dearer}"
    assert main(command) == 1
    assert "Could not tell" in capsys.readouterr().out
    assert len(steps_in_files(git)[0].points) == 1


def test_a_count_that_differs_between_processes_is_no_step(git, capsys):
    tally = git.folder.parent / "processes"
    model = f"""
with open({str(tally)!r}, "a") as file:
    file.write(".")
    products = file.tell()

def layer(x):
    for _ in range(products):
        x = x @ x
    return x
"""
    git.commit({"model.py": model, "test_it.py": LAYER.replace("64", "8")})
    git.commit()
    assert main(["timeline", "HEAD~1..HEAD", "test_it.py::test_layer"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Steps at 0 of 1 commits")
    assert "it differs between processes" in output


def test_a_commit_whose_worker_was_killed_is_measured_again(git, tmp_path, capsys):
    model = f"""
import os
def layer(x):
    if {{0}} == 2 and os.path.exists({str(tmp_path / "once")!r}):
        os.remove({str(tmp_path / "once")!r}), os.kill(os.getpid(), 9)
    for _ in range(min({{0}}, 2)):
        x = x @ x
    return x
"""
    _, step, _ = (
        git.commit({"model.py": model.format(n), "test_it.py": LAYER}, f"Commit {n}") for n in (1, 2, 3)
    )
    (tmp_path / "once").touch()
    outputs = []
    for _ in range(2):
        main(["timeline", "HEAD~2..", "test_it.py::test_layer"])
        outputs.append(capsys.readouterr().out)
    assert "did not run" in outputs[0]
    assert "did not run" not in outputs[1]
    assert outputs[1].startswith(f"{step[:7]} Commit 2")
    assert "Steps at 1 of 2 commits" in outputs[1]


def test_with_time_it_finds_a_slowdown_that_no_count_shows(git, capsys):
    fast = git.commit({"pytest.ini": SETTINGS, "model.py": FAST})
    slow = git.commit({"model.py": SLOW}, "Slow it")
    git.write({"test_it.py": WITH_A_RATE})
    assert main(["timeline", "HEAD~1..", "--time"]) == 0
    assert capsys.readouterr().out.startswith(f"{slow[:7]} Slow it\n  test_it.py::test_step\n    slower: +")
    assert steps_in_files(git, "test_step::decode")[0].points[-1].result.items_per_second == pytest.approx(50)
    trend, steps = steps_in_files(git, "test_step")
    assert steps == [(fast, slow)]
    assert trend.steps[0].paired_time > 2
    assert [point.result.seconds is not None for point in trend.points] == [True, True]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("HEAD", "is not a range"),
        ("..HEAD", "is not a range"),
        ("HEAD~1...HEAD", "is not a range"),
        ("nowhere..HEAD", "git knows no commit"),
        ("HEAD..HEAD~1", "does not come before"),
    ],
)
def test_a_bad_range_is_named(git, capsys, typed, cause):
    git.commit()
    git.commit()
    assert main(["timeline", typed]) == 2
    assert cause in capsys.readouterr().err
