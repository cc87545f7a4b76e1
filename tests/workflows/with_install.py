"""The first pages and the workflow with their install steps, which download. `make test-readme` runs it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.workflows.github import ROOT, Job, load
from tests.workflows.walkthrough import follow

GETTING_STARTED = (ROOT / "docs/getting-started.md").read_text()


@pytest.fixture
def fresh_python(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "python"], check=True)
    monkeypatch.setenv("PATH", str(tmp_path / "python/bin"), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def clone(project, tmp_path):
    """A clone of the working tree."""
    project.git("init", repository := tmp_path / "published")
    for words in (("add", "--all"), ("commit", "--message=The working tree")):
        project.git(f"--git-dir={repository / '.git'}", f"--work-tree={ROOT}", *words, cwd=ROOT)
    project.git("clone", repository, tmp_path / "pytest-mlx")
    return tmp_path / "pytest-mlx"


def test_the_readmes_first_screen(fresh_python, clone):
    first_screen = (ROOT / "README.md").read_text().partition("\n## ")[0]
    output = follow(first_screen, clone, os.environ)
    assert re.search(r"generation [\d.]+ tokens/s.*\(estimated\);\s+needs", output, re.DOTALL)


def test_getting_started(fresh_python, clone):
    assert "more work at lora.py:2" in follow(GETTING_STARTED, clone, os.environ)


def test_its_workflow_comments_on_its_slowdown(needs, fresh_python, project, tmp_path):
    needs("gh")
    (start := tmp_path / "pytest-mlx").mkdir()
    follow(GETTING_STARTED, start, os.environ, skip=("venv", "pip install", "pytest"))
    (workflows := tmp_path / "demo/.github/workflows").mkdir(parents=True)
    example = (ROOT / "examples/mlx-workflow.yml").read_text()
    # The job that times is a Mac's. On Linux, MLX needs a build named.
    (workflows / "mlx.yml").write_text(example.replace("mlx==", "mlx[cpu]=="))
    project.git("rm", "-r", ".")
    shutil.copytree(
        tmp_path / "demo", project.clone, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True
    )
    project.commit({})
    project.push()
    slower = (project.clone / "lora.py").read_text().replace("(x @ down) @ up", "x @ (down @ up)")
    project.commit({"lora.py": slower})
    event, workflow = project.pull_request(), load(project.clone / ".github/workflows/mlx.yml")
    assert Job(project, workflow, "time", event, install=True).failed == ["Benchmark"]
    assert Job(project, workflow, "publish", event, install=True).failed == []
    (comment,) = project.api.comments
    assert "1 regression" in comment["body"]
    assert "`lora.py:2`" in comment["body"]
