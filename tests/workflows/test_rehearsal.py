"""The shell steps of the users' workflow, run for real against a local git remote.

Checkouts are clones and artifacts are folders. Install steps are left out: the tests' environment stands in.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "examples/mlx-workflow.yml").read_text())
EXPRESSIONS = {"${{ matrix.runner.expect }}": "", "${{ strategy.job-index }}": "0"}
# The tolerance is far above any machine's noise, and the slowdown far above the tolerance.
SETTINGS = "[pytest]\nmlx_suite = off\nmlx_tolerance = 400\n"
TESTS = """
import mlx.core as mx
import pytest

def model(x):
    for _ in range({layers}):
        x = mx.sin(x)
    return x

@pytest.mark.requires_memory(1)
def test_model(mlx_benchmark):
    mlx_benchmark(model, mx.arange(2.0**16))
"""


class Project:
    def __init__(self, folder):
        self.folder, self.origin, self.clone = folder, folder / "origin.git", folder / "clone"
        self.git("init", "--bare", "--initial-branch=main", self.origin, cwd=folder)
        self.git("clone", self.origin, self.clone, cwd=folder)
        self.git("symbolic-ref", "HEAD", "refs/heads/main")
        (self.clone / "pytest.ini").write_text(SETTINGS)
        self.commit("main", layers=1)

    def git(self, *words, cwd=None):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        return subprocess.run(
            command, cwd=cwd or self.clone, check=True, capture_output=True, text=True
        ).stdout

    def commit(self, branch, layers):
        (self.clone / "test_model.py").write_text(TESTS.format(layers=layers))
        self.git("add", ".")
        self.git("commit", "--message=Change the model")
        self.git("push", "origin", f"HEAD:refs/heads/{branch}")

    def saved_runs(self):
        return self.git("ls-tree", "--name-only", WORKFLOW["env"]["HISTORY_BRANCH"], cwd=self.origin).split()

    def job(self, name, branch, artifacts):
        """Returns the names of the steps that failed. The job's files and log stay under self.temp."""
        event = "push" if branch == "main" else "pull_request"
        self.temp = Path(tempfile.mkdtemp(dir=self.folder))
        workspace, failed = self.temp / "workspace", []
        environment = {
            **os.environ,
            **WORKFLOW["env"],
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_NAME": event,
            "GITHUB_SHA": self.git("rev-parse", branch, cwd=self.origin).strip(),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary.md"),
            "RUNNER_TEMP": str(self.temp),
        }
        self.log = ""
        for step in WORKFLOW["jobs"][name]["steps"]:
            condition, action = step.get("if", ""), step.get("uses", "")
            if (failed and "!cancelled()" not in condition) or ("== 'push'" in condition and event != "push"):
                continue
            path = Path(step.get("with", {}).get("path", "").replace("${{ runner.temp }}", str(self.temp)))
            if "checkout" in action:
                self.git("clone", "--depth=1", f"--branch={branch}", self.origin.as_uri(), workspace)
            elif "upload-artifact" in action and path.is_dir():
                shutil.copytree(path, artifacts, dirs_exist_ok=True)
            elif "download-artifact" in action:
                shutil.copytree(artifacts, path)
            elif "run" in step and step["name"] != "Install":
                own = {key: EXPRESSIONS[value] for key, value in step.get("env", {}).items()}
                command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
                done = subprocess.run(
                    command, cwd=workspace, env=environment | own, capture_output=True, text=True
                )
                self.log += done.stdout + done.stderr
                failed += [step["name"]] * bool(done.returncode)
        print(self.log)
        return failed


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    return Project(tmp_path)


def test_saved_runs_then_a_slowdown_an_acceptance_and_a_pass(project, tmp_path):
    for number in range(3):
        assert project.job("bench", "main", tmp_path / f"main-{number}") == []
        assert project.job("save", "main", tmp_path / f"main-{number}") == []
    assert len(project.saved_runs()) == 3

    project.commit("heavier", layers=100)
    assert project.job("bench", "heavier", tmp_path / "slow") == ["Test and benchmark"]
    assert "\n::error file=test_model.py,line=10,title=Slower" in project.log
    assert "1 regression" in (project.temp / "summary.md").read_text()
    assert [path.name for path in (tmp_path / "slow").rglob("*")] == ["result-0.json"]

    assert project.job("report", "heavier", tmp_path / "slow") == []
    assert "<dt>Runs</dt><dd>4</dd>" in (project.temp / "mlx-report.html").read_text(encoding="utf-8")
    assert "ran on some runner (1 in all)" in project.log

    accept = ["accept", f"--from={tmp_path / 'slow/result-0.json'}", "--reason=a deeper model"]
    subprocess.run([sys.executable, "-m", "pytest_mlx", *accept], cwd=project.clone, check=True)
    project.commit("heavier", layers=100)
    assert project.job("bench", "heavier", tmp_path / "accepted") == []
    (result,) = json.loads((tmp_path / "accepted/result-0.json").read_text())["results"]
    assert (result["outcome"], len(result["acceptances"])) == ("passed", 1)


def test_saving_survives_a_refused_push_and_a_rerun(project, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name / "new").mkdir(parents=True)
        (tmp_path / name / "new" / f"{name}.json").write_text(json.dumps(name))
    assert project.job("save", "main", tmp_path / "first") == []
    hook = project.origin / "hooks" / "pre-receive"
    hook.write_text('#!/bin/sh\nrm "$0"\nexit 1\n')
    hook.chmod(0o755)
    for _ in range(2):
        assert project.job("save", "main", tmp_path / "second") == []
    assert not hook.exists()
    assert project.saved_runs() == ["first.json", "second.json"]


def test_an_unreachable_remote_is_not_taken_for_an_empty_history(project):
    (step,) = (one for one in WORKFLOW["jobs"]["bench"]["steps"] if one.get("name") == "Restore the history")
    command = ["bash", "-eo", "pipefail", "-c", step["run"]]
    environment = os.environ | WORKFLOW["env"]
    assert subprocess.run(command, cwd=project.clone, env=environment).returncode == 0
    shutil.rmtree(project.origin)
    assert subprocess.run(command, cwd=project.clone, env=environment).returncode != 0
