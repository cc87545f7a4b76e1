"""The users' workflow with every step as written. It downloads MLX, so only `make test-readme` runs it."""

import os
import subprocess
import sys

from tests.workflows.github import Job, load

WORKFLOW = load("examples/mlx-workflow.yml")


def test_a_slower_pull_request_fails_and_gets_its_comment(project, needs, tmp_path, monkeypatch):
    needs("gh")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "python"], check=True)  # as from setup-python
    monkeypatch.setenv("PATH", str(tmp_path / "python/bin"), prepend=os.pathsep)
    project.push()
    project.commit(project.model(40))
    event = project.pull_request()
    assert Job(project, WORKFLOW, "bench", event, install=True).failed == ["Benchmark"]
    assert Job(project, WORKFLOW, "publish", event, install=True).failed == []
    (comment,) = project.api.comments
    assert "1 regression" in comment["body"]
