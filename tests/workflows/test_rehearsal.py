"""The shell steps of the users' workflow, run for real against a local git remote.

Checkouts are shallow clones, of a merge commit for a pull request, and artifacts are folders. The tests'
environment stands in for the Install step, which with_install.py runs.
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

ROOT = Path(__file__).parents[2]
WORKFLOW = yaml.safe_load((ROOT / "examples/mlx-workflow.yml").read_text())
EXPRESSIONS = {"${{ matrix.runner.expect }}": "", "${{ strategy.job-index }}": "0"}
# The tolerance is far above any machine's noise, and the slowdown far above the tolerance on any device.
SETTINGS = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "model"
version = "1"
dependencies = ["mlx[cpu]; sys_platform == 'linux'"]

[tool.pytest.ini_options]
addopts = "--benchmark-max-time=0.05"
mlx_suite = "off"
mlx_tolerance = "400"
"""
MODEL = """
import time

def step(x):
    time.sleep({seconds})
    return x + 1
"""
TESTS = """
import mlx.core as mx
import pytest

import model

@pytest.mark.requires_memory(1)
def test_model(mlx_benchmark):
    mlx_benchmark(model.step, mx.ones(4096))
"""
FAST, SLOW = 0.002, 0.06


class Project:
    def __init__(self, folder):
        self.folder, self.origin, self.clone = folder, folder / "origin.git", folder / "clone"
        self.git("init", "--bare", "--initial-branch=main", self.origin, cwd=folder)
        self.git("clone", self.origin, self.clone, cwd=folder)
        self.git("symbolic-ref", "HEAD", "refs/heads/main")
        (self.clone / "pyproject.toml").write_text(SETTINGS)
        (self.clone / "test_model.py").write_text(TESTS)
        (self.clone / "src/model").mkdir(parents=True)
        # Where the workflow expects pytest-mlx, with tests that must not be collected.
        vendored = self.clone / WORKFLOW["env"]["PYTEST_MLX"]
        for name in ("pytest_mlx", "vllm_mlx", "tests"):
            shutil.copytree(ROOT / name, vendored / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "conftest.py", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, vendored)
        self.commit("main", FAST)

    def git(self, *words, cwd=None):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        return subprocess.run(
            command, cwd=cwd or self.clone, check=True, capture_output=True, text=True
        ).stdout

    def commit(self, branch, seconds):
        (self.clone / "src/model/__init__.py").write_text(MODEL.format(seconds=seconds))
        self.git("add", ".")
        self.git("commit", "--message=Change the model")
        self.git("push", "origin", f"HEAD:refs/heads/{branch}")

    def merge(self, branch):
        """Make the commit that GitHub tests for a pull request, and return its branch."""
        tree = self.git("rev-parse", f"{branch}^{{tree}}", cwd=self.origin).strip()
        commit = self.git("commit-tree", tree, "-p", "main", "-p", branch, "-m", "Merge", cwd=self.origin)
        self.git("branch", "--force", "merge", commit.strip(), cwd=self.origin)
        return "merge"

    def saved_runs(self):
        return self.git("ls-tree", "--name-only", WORKFLOW["env"]["HISTORY_BRANCH"], cwd=self.origin).split()

    def job(self, name, branch, artifacts, install=False):
        """Returns the names of the steps that failed. The job's files and log stay under self.temp."""
        event = "push" if branch == "main" else "pull_request"
        branch = branch if event == "push" else self.merge(branch)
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
        if install:
            environment |= {"GITHUB_PATH": str(self.temp / "path"), "PYTHONPATH": ""}
        else:
            environment["PYTHONPATH"] = os.pathsep.join([str(workspace / "src"), str(ROOT)])
        self.log = ""
        for step in WORKFLOW["jobs"][name]["steps"]:
            condition, action = step.get("if", ""), step.get("uses", "")
            if (failed and "!cancelled()" not in condition) or ("== 'push'" in condition and event != "push"):
                continue
            path = Path(step.get("with", {}).get("path", "").replace("${{ runner.temp }}", str(self.temp)))
            if "checkout" in action:
                depth = step.get("with", {}).get("fetch-depth", 1)
                self.git("clone", f"--depth={depth}", f"--branch={branch}", self.origin.as_uri(), workspace)
            elif "upload-artifact" in action and path.is_dir():
                shutil.copytree(path, artifacts, dirs_exist_ok=True)
            elif "download-artifact" in action:
                shutil.copytree(artifacts, path)
            elif "run" in step and (install or step["name"] != "Install"):
                own = {key: EXPRESSIONS[value] for key, value in step.get("env", {}).items()}
                command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
                done = subprocess.run(
                    command, cwd=workspace, env=environment | own, capture_output=True, text=True
                )
                self.log += done.stdout + done.stderr
                failed += [step["name"]] * bool(done.returncode)
                if step["name"] == "Install" and not failed:
                    environment["PATH"] = (
                        (self.temp / "path").read_text().strip() + os.pathsep + os.environ["PATH"]
                    )
        print(self.log)
        return failed


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    return Project(tmp_path)


def test_saved_runs_then_a_slowdown_an_acceptance_and_a_pass(project, tmp_path):
    for number in range(2):
        assert project.job("bench", "main", tmp_path / f"main-{number}") == []
        assert project.job("save", "main", tmp_path / f"main-{number}") == []
    assert len(project.saved_runs()) == 2

    project.commit("heavier", SLOW)
    assert project.job("bench", "heavier", tmp_path / "slow") == ["Test and benchmark"]
    assert "\n::error file=test_model.py,line=7,title=Slower" in project.log
    assert f"pairs of processes, commit {project.git('rev-parse', 'origin/main')[:12]}" in project.log
    assert "1 regression" in (project.temp / "summary.md").read_text()
    assert [path.name for path in (tmp_path / "slow").rglob("*")] == ["result-0.json"]

    assert project.job("report", "heavier", tmp_path / "slow") == []
    assert "<dt>Runs</dt><dd>3</dd>" in (project.temp / "mlx-report.html").read_text(encoding="utf-8")
    assert "ran on some runner (1 in all)" in project.log

    accept = ["accept", f"--from={tmp_path / 'slow/result-0.json'}", "--reason=a deeper model"]
    subprocess.run([sys.executable, "-m", "pytest_mlx", *accept], cwd=project.clone, check=True)
    project.commit("heavier", SLOW)
    assert project.job("bench", "heavier", tmp_path / "accepted") == []
    (result,) = json.loads((tmp_path / "accepted/result-0.json").read_text())["results"]
    assert (result["outcome"], result["reason"]) == ("passed", "accepted: a deeper model")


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
