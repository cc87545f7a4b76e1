"""A project with a remote, and the events that GitHub would send for it."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.workflows.github import REPOSITORY, Api
from tests.workflows.runners import write_stand_in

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
mlx_against_time = "1"
"""
MODEL = """
import mlx.core as mx

def step(x):
    for _ in range({layers}):
        x = mx.tanh(x @ x)
    return x
"""
TESTS = """
import mlx.core as mx
import pytest

import model

@pytest.mark.requires_memory(1)
def test_model(mlx_benchmark):
    mlx_benchmark(model.step, mx.ones((128, 128)))

def test_shape():
    assert model.step(mx.ones((2, 2))).shape == (2, 2)
"""


class Event(NamedTuple):
    context: dict  # its part of the `github` context
    is_read_only: bool = False


class Project:
    def __init__(self, folder, api):
        self.folder, self.api = folder, api
        self.origin, self.clone = folder / REPOSITORY, folder / "clone"
        self._run_ids = itertools.count(1)
        self.git("init", "--bare", "--initial-branch=main", self.origin, cwd=folder)
        self.git("config", "uploadpack.allowAnySHA1InWant", "true", cwd=self.origin)
        self.git("clone", self.origin, self.clone, cwd=folder)
        self.git("symbolic-ref", "HEAD", "refs/heads/main")
        self.commit({"pyproject.toml": SETTINGS, "test_model.py": TESTS, **self.model(1)})

    @staticmethod
    def model(layers):
        return {"src/model/__init__.py": MODEL.format(layers=layers)}

    def git(self, *words, cwd=None):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        done = subprocess.run(command, cwd=cwd or self.clone, check=True, capture_output=True, text=True)
        return done.stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            (self.clone / name).write_text(text)
        self.git("add", ".")
        self.git("commit", "--allow-empty", "--message=Change the project")
        return self.git("rev-parse", "HEAD")

    def push(self, branch="main"):
        before = self.git("ls-remote", "origin", f"refs/heads/{branch}")[:40] or "0" * 40
        self.git("push", "--force", "origin", f"HEAD:refs/heads/{branch}")
        return self._event("push", self.git("rev-parse", "HEAD"), f"refs/heads/{branch}", {"before": before})

    def pull_request(self, owner="team", branch="change"):
        """Open or update number 7 with the clone's HEAD, and make the merge commit that GitHub tests."""
        head, base = self.git("rev-parse", "HEAD"), self.git("rev-parse", "main", cwd=self.origin)
        merge = self.git("commit-tree", "HEAD^{tree}", "-p", base, "-p", head, "-m", "Merge")
        self.git("push", "--force", "origin", f"{merge}:refs/pull/7/merge")
        self.api.pulls = [{"number": 7, "locked": False, "head": {"sha": head, "label": f"{owner}:{branch}"}}]
        source = {"sha": head, "ref": branch, "repo": {"full_name": f"{owner}/model"}}
        payload = {"pull_request": {"number": 7, "head": source, "base": {"sha": base, "ref": "main"}}}
        return self._event("pull_request", merge, "refs/pull/7/merge", payload, owner != "team")

    def merge_group(self):
        """Queue the clone's HEAD for merging."""
        head, base = self.git("rev-parse", "HEAD"), self.git("rev-parse", "main", cwd=self.origin)
        ref = f"refs/heads/gh-readonly-queue/main/pr-7-{base}"
        self.git("push", "origin", f"HEAD:{ref}")
        return self._event("merge_group", head, ref, {"merge_group": {"base_sha": base}})

    def run_again(self, event, names):
        """Return the next attempt, in which the jobs that are not named are listed again, under new ids."""
        run_id, attempt = event.context["run_id"], event.context["run_attempt"]
        again = event._replace(context=event.context | {"run_attempt": attempt + 1})
        for job in list(self.api.jobs):
            if (job["run_id"], job["run_attempt"]) == (run_id, attempt) and job["name"] not in names:
                self.api.add_job(again, job["name"], job["conclusion"])["started_at"] = job["started_at"]
        return again

    def completed(self, pull_request):
        """Return the event that follows a pull request's run."""
        head = pull_request.context["event"]["pull_request"]["head"]
        run = {"id": pull_request.context["run_id"], "event": "pull_request", "conclusion": "failure"}
        run |= {"head_sha": head["sha"], "head_branch": head["ref"], "head_repository": head["repo"]}
        main = self.git("rev-parse", "main", cwd=self.origin)
        return self._event("workflow_run", main, "refs/heads/main", {"workflow_run": run})

    def _event(self, name, sha, ref, payload, is_read_only=False):
        payload = {**payload, "repository": {"default_branch": "main"}}
        context = {
            "event_name": name,
            "sha": sha,
            "ref": ref,
            "run_id": next(self._run_ids),
            "run_attempt": 1,
            "event": payload,
        }
        return Event(context, is_read_only)

    def check_out(self, commit, folder, depth):
        self.git("init", cwd=folder)
        self.git("remote", "add", "origin", self.origin.as_uri(), cwd=folder)
        self.git("fetch", f"--depth={depth}", "origin", commit, cwd=folder)
        self.git("checkout", "--detach", commit, cwd=folder)
        self.git("submodule", "update", "--init", "--depth=1", cwd=folder)

    def artifacts(self, run_id):
        (folder := self.folder / f"artifacts-{run_id}").mkdir(exist_ok=True)
        return folder

    def saved_runs(self):
        return self.git("ls-tree", "--name-only", "mlx-bench-history", cwd=self.origin).split()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    with Api() as api:
        yield Project(tmp_path, api)
        api.shutdown()


@pytest.fixture
def arguments_only(tmp_path):
    """Inputs with which the action's call of pytest only prints its arguments, as the log's last line."""
    return {"python": str(write_stand_in(tmp_path / "python"))}


@pytest.fixture
def needs(monkeypatch):
    """Skip the test for want of a program, except in CI."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def check(program):
        if not (shutil.which(program) or os.environ.get("CI")):
            pytest.skip(f"needs {program}: run .ci/install-tools")

    return check
