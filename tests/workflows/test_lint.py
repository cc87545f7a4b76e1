"""The workflows and the action are valid, and hold no more power than they need."""

import json
import shutil
import subprocess

import pytest

from tests.workflows.github import ACTION, ROOT, load

WORKFLOWS = [".github/workflows/ci.yml", *(f"examples/{path.name}" for path in ROOT.glob("examples/*.yml"))]
each_workflow = pytest.mark.parametrize("path", sorted(WORKFLOWS))


def lint(*command, cwd=ROOT):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_actionlint(needs, tmp_path):
    needs("actionlint")
    (tmp_path / ".git").mkdir()
    (folder := tmp_path / ".github/workflows").mkdir(parents=True)
    # Beside a local copy of the action, the inputs and outputs that the workflows name are checked too.
    shutil.copy(ROOT / "action.yml", tmp_path)
    for path in WORKFLOWS:
        (folder / (ROOT / path).name).write_text((ROOT / path).read_text().replace(ACTION, "./"))
    # actionlint does not read a composite action's steps, so they become a job.
    action = load("action.yml")
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
    (folder / "steps.yml").write_text(
        json.dumps({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})
    )
    assert lint("actionlint", cwd=tmp_path) == (0, "")


def test_shellcheck(needs):
    needs("shellcheck")
    assert lint("shellcheck", *ROOT.glob("action/*.sh")) == (0, "")


def test_no_expression_is_pasted_into_a_shell_as_code():
    jobs = [job for path in WORKFLOWS for job in load(path)["jobs"].values()]
    steps = [step for job in [*jobs, load("action.yml")["runs"]] for step in job["steps"]]
    assert [step for step in steps if "${{" in step.get("run", "")] == []


@each_workflow
def test_a_job_that_may_write_never_has_the_projects_code(path):
    workflow = load(path)
    assert "secrets." not in (ROOT / path).read_text()
    assert "pull_request_target" not in workflow[True]  # YAML reads "on" as True
    for job in workflow["jobs"].values():
        if "write" in job.get("permissions", workflow["permissions"]).values():
            used = [(step["uses"], step["with"]) for step in job["steps"] if "uses" in step]
            assert used == [(ACTION, {"mode": "publish"})]


def test_the_first_workflow_is_short():
    assert len((ROOT / "examples/mlx-workflow.yml").read_text().splitlines()) <= 60


@each_workflow
def test_a_required_check_reports_in_a_merge_queue(path):
    events = load(path)[True]
    assert ("merge_group" in events) == ("pull_request" in events)
