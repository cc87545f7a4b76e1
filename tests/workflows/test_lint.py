"""Both workflows are valid, and hold no more power than they need."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
each_workflow = pytest.mark.parametrize(
    "path",
    [ROOT / ".github/workflows/ci.yml", ROOT / "examples/mlx-workflow.yml"],
    ids=lambda path: path.name,
)


@each_workflow
def test_actionlint(path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if not (shutil.which("actionlint") or os.environ.get("CI")):
        pytest.skip("needs actionlint: run .ci/install-tools")
    done = subprocess.run(["actionlint", path], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@each_workflow
def test_a_pull_request_can_only_read(path):
    workflow = yaml.safe_load(path.read_text())
    assert workflow[True] == {"push": {"branches": ["main"]}, "pull_request": None}  # YAML reads "on" as True
    assert workflow["permissions"] == {"contents": "read"}
    assert "secrets." not in path.read_text()
    for job in workflow["jobs"].values():
        scripts = "".join(step.get("run", "") for step in job["steps"])
        assert "${{" not in scripts  # an expression would be pasted into the shell as code
        if "permissions" in job:
            assert "github.event_name == 'push' && github.ref == 'refs/heads/main'" in job["if"]
            assert "pip" not in scripts
            assert "pytest" not in scripts
