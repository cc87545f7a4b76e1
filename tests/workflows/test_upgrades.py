"""The comment on a pull request that upgrades MLX, which both of its sides then run with."""

from dataclasses import replace

import pytest

from pytest_mlx.results.records import Against, now
from pytest_mlx.results.result_file import dump_run
from tests.workflows.runners import bench, made_up_run, publish

NEW = made_up_run(verdict="same", versions={"MLX": "0.32.5", "mlx-lm": "0.32.2", "Python": "3.12.9"})


def save(project, commit, versions):
    """Put a run on the history's branch."""
    project.git("switch", "--orphan", "saved")
    project.commit({"run.json": dump_run(made_up_run(commit=commit, time=now(), versions=versions))})
    project.push("mlx-bench-history")
    project.git("switch", "main")


def upgrades(project, files, run=NEW):
    project.commit(files)
    (file,) = bench(project, project.pull_request(), run).temp.glob("mlx-results-*/*.json")
    found = file.with_suffix(".upgrades")
    return found.read_text().splitlines() if found.exists() else []


def test_the_comment_says_once_that_it_was_not_measured_and_how_to(needs, project):
    needs("gh")
    save(project, project.push().context["sha"], NEW.versions | {"MLX": "0.31.2", "Python": "3.11.0"})
    project.commit({"setup.cfg": "install_requires = mlx>=0.32"})
    event = project.pull_request()
    bench(project, event, NEW, "bench")
    comment = publish(project, event)
    assert "MLX benchmarks: 2 same, 1 upgrade not measured on 2 runners\n" in comment
    assert "- **Upgrade not measured**: `MLX 0.31.2 to 0.32.5`" in comment
    assert comment.count("--mlx-against-python") == 1


def test_a_base_that_was_not_benchmarked_has_the_versions_of_the_last_run(project):
    save(project, project.git("rev-parse", "HEAD"), NEW.versions | {"mlx-lm": "0.30.0"})
    project.commit({"README.md": ""})
    project.push()
    assert upgrades(project, project.model(2)) == ["mlx-lm 0.30.0 to 0.32.2"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".github/workflows/mlx.yml", 'run: pip install . "mlx[cpu]=={}" pytest==9.0.1\n'),
        ("uv.lock", '[[package]]\r\nname = "mlx"\r\nversion = "{}"\r\n'),
    ],
)
def test_without_a_history_the_diff_tells(project, name, text):
    project.commit({name: text.format("0.32.4")})
    project.push()
    assert upgrades(project, {name: text.format("0.32.5")}) == ["MLX 0.32.4 to 0.32.5"]


def test_other_changes_of_versions_are_no_upgrade(project):
    project.commit({"requirements.txt": "numpy==2.1.0\n", "version.txt": "0.32.4\n"})
    base = project.push().context["sha"]
    assert upgrades(project, {"requirements.txt": "numpy==2.2.0\n", "first-pin.txt": "mlx==0.32.5\n"}) == []
    project.git("reset", "--hard", base)
    save(project, base, NEW.versions)
    assert upgrades(project, {"version.txt": "0.32.5\n"}) == []


def test_a_base_with_an_environment_of_its_own_has_measured_it(project):
    save(project, project.push().context["sha"], {"MLX": "0.31.2"})
    result = replace(NEW.results[0], against=Against(python="/old/bin/python"))
    assert upgrades(project, project.model(2), replace(NEW, results=(result,))) == []
