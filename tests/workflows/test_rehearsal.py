"""The example workflows and the action, step by step, against the stand-ins of github.py.

The tests' environment stands in for the install steps, which with_install.py runs.
"""

import json
import shutil
import subprocess
import sys

import pytest

from tests.workflows.github import BOT, Job
from tests.workflows.runners import FLEET, FORK_WORKFLOW, WORKFLOW, pytest_arguments, upload


@pytest.fixture(autouse=True)
def gh(needs):
    needs("gh")


def test_a_saved_run_then_a_slowdown_its_comment_an_acceptance_and_the_update(project):
    first = project.push()
    assert [Job(project, WORKFLOW, name, first).failed for name in ("time", "publish")] == [[], []]
    assert len(project.saved_runs()) == 1

    project.commit(project.model(40))
    slow = project.pull_request()
    bench = Job(project, WORKFLOW, "time", slow)
    assert bench.failed == ["Benchmark"]
    assert "1 deselected" in bench.log
    assert "\n::error file=src/model/__init__.py,line=5," in bench.log
    assert Job(project, WORKFLOW, "publish", slow).failed == []
    (comment,) = project.api.comments
    for words in ("1 regression", "src/model/__init__.py:6", "39 more Matmul", first.context["sha"][:12]):
        assert words in comment["body"]
    artifacts = project.artifacts(slow.context["run_id"])
    assert "<dt>Runs</dt><dd>2</dd>" in (artifacts / "mlx-report/mlx-report.html").read_text(encoding="utf-8")

    (result,) = artifacts.glob("mlx-result-*/time-0.json")
    accept = ["accept", f"--from={result}", "--reason=a deeper model"]
    subprocess.run([sys.executable, "-m", "pytest_mlx", *accept], cwd=project.clone, check=True)
    project.commit({})
    accepted = project.pull_request()
    inputs = {"count-only": "true"}
    assert [Job(project, WORKFLOW, name, accepted, inputs).failed for name in ("time", "publish")] == [
        [],
        [],
    ]
    (comment,) = project.api.comments
    assert "accepted: a deeper model" in comment["body"]
    assert "regression" not in comment["body"]
    assert len(project.saved_runs()) == 1


def test_the_fleet_shares_one_comment_and_checks_coverage(project):
    project.push()
    project.commit(project.model(1) | {"notes.txt": ""})
    event, inputs = project.pull_request(), {"count-only": "true", "args": ""}
    ran = Job(project, FLEET, "bench", event, inputs, runner={"index": 0})
    assert (ran.failed, "2 passed" in ran.log) == ([], True)
    mislabelled = Job(project, FLEET, "bench", event, runner={"index": 1, "expect": "M1 Ultra"})
    assert (mislabelled.failed, "M1 Ultra" in mislabelled.log) == (["Benchmark"], True)
    publish = Job(project, FLEET, "publish", event)
    assert (publish.failed, "ran on some runner (1 in all)" in publish.log) == ([], True)
    (comment,) = project.api.comments
    assert "1 runner failed; 1 same" in comment["body"]


def test_a_push_is_compared_with_the_previous_head_and_only_main_is_saved(project, arguments_only):
    def flags(event):
        words = pytest_arguments(Job(project, WORKFLOW, "time", event, arguments_only))
        return [word for word in words if word.startswith(("--mlx-save", "--mlx-against"))]

    first = project.push()
    assert flags(first) == ["--mlx-save"]
    commits = [project.commit(project.model(layers)) for layers in range(2, 6)]
    assert flags(project.push()) == ["--mlx-save", f"--mlx-against={first.context['sha']}"]
    assert flags(project.push("other")) == []
    project.git("reset", "--hard", commits[1])
    project.commit(project.model(9))
    assert flags(project.push()) == ["--mlx-save", f"--mlx-against={commits[1]}"]


def test_the_base_of_a_pull_request_is_the_merges_parent_with_its_submodule(project, arguments_only):
    library = project.folder / "library"
    project.git("init", library)
    project.git("commit", "--allow-empty", "--message=Old", cwd=library)
    project.git("submodule", "add", library.as_uri(), "the library")
    stale, base = project.git("rev-parse", "HEAD"), project.commit({})
    project.push()
    project.git("commit", "--allow-empty", "--message=New", cwd=library)
    project.git("pull", cwd=project.clone / "the library")
    project.commit({})
    event = project.pull_request()
    event.context["event"]["pull_request"]["base"]["sha"] = stale
    job = Job(project, WORKFLOW, "time", event, arguments_only)
    assert f"--mlx-against={base}" in pytest_arguments(job)
    old = project.git("rev-parse", "HEAD^", cwd=library)
    assert project.git("cat-file", "-t", old, cwd=job.workspace / "the library") == "commit"


def test_inputs_stay_text(project, arguments_only):
    inputs = {**arguments_only, "args": "-k 'a or b'\r\n $(date) * ;", "count-only": "True"}
    words = pytest_arguments(Job(project, WORKFLOW, "time", project.push(), inputs))
    assert words[-5:] == ["-k", "a or b", "$(date)", "*", ";"]
    assert "--mlx-count-only" in words
    project.commit(project.model(2))
    inputs = {**arguments_only, "estimate": " M2 Max 30-core $(date) *\r\n"}
    words = pytest_arguments(Job(project, WORKFLOW, "time", project.push(), inputs))
    assert "--mlx-estimate=M2 Max 30-core $(date) *" in words


@pytest.mark.parametrize("inputs", [{"mode": "comment"}, {"count-only": "yes"}, {"name": "a/b"}])
def test_a_bad_input_is_named(project, inputs):
    job = Job(project, WORKFLOW, "time", project.push(), inputs)
    assert job.failed == ["Check the inputs"]
    assert f"::{next(iter(inputs))} m" in job.log


def test_a_token_that_writes_is_kept_from_a_forks_code(project):
    project.push()
    event = project.completed(project.pull_request("stranger"))
    assert Job(project, FORK_WORKFLOW, "publish", event, {"mode": "bench"}).failed == ["Check the inputs"]


def test_a_change_to_docs_is_skipped_and_only_corrects_an_earlier_comment(project, arguments_only):
    project.push()
    project.commit({"README.md": "", "docs/deep/plot.py": ""})
    event = project.pull_request()
    bench = Job(project, WORKFLOW, "time", event, arguments_only)
    assert (bench.failed, "--mlx-bench" in bench.log) == ([], False)
    assert Job(project, WORKFLOW, "publish", event).failed == project.api.comments == []
    project.api.add_comment(BOT, "<!-- pytest-mlx -->\n1 regression")
    Job(project, WORKFLOW, "publish", event)
    assert "not run" in project.api.comments[0]["body"]
    assert pytest_arguments(
        Job(project, WORKFLOW, "time", event, arguments_only | {"skip-paths": " *.md\r\n"})
    )


def test_only_our_own_comment_is_updated_and_only_for_the_latest_commit(project):
    project.push()
    for author, body in [("someone", "<!-- pytest-mlx -->\nquoted"), (BOT, "coverage"), ("someone", "fine")]:
        project.api.add_comment(author, body)
    others, events = json.dumps(project.api.comments), []
    for name in ("test_first", "test_second"):
        project.commit({})
        events.append(project.pull_request(branch="a&b#$(c)"))
        upload(project, events[-1], name)
        assert Job(project, WORKFLOW, "publish", events[-1]).failed == []
    assert Job(project, WORKFLOW, "publish", events[0]).failed == []
    assert json.dumps(project.api.comments[:-1]) == others
    assert "test_second" in project.api.comments[-1]["body"]


def test_a_fork_gets_its_comment_from_the_second_workflow(project):
    project.push()
    project.commit({})
    event = project.pull_request("stranger")
    folder = upload(project, event)
    first = Job(project, WORKFLOW, "publish", event)
    assert (first.failed, project.api.comments, "test_model" in first.summary) == ([], [], True)
    for suffix, text in ((".status", "0"), (".json", "{")):
        (folder / "other").with_suffix(suffix).write_text(text)
    second = Job(project, FORK_WORKFLOW, "publish", project.completed(event))
    assert (second.failed, list(second.workspace.iterdir())) == ([], [])
    (comment,) = project.api.comments
    for words in (
        "test_model",
        "`other`: its result file cannot be read",
        f"runs/{event.context['run_id']})",
    ):
        assert words in comment["body"]
    assert not Job(project, FORK_WORKFLOW, "publish", project.completed(project.pull_request())).ran


def test_no_permission_is_a_warning_and_any_other_error_fails(project):
    project.push()
    event = project.pull_request()
    upload(project, event)
    job = Job(project, WORKFLOW, "publish", event._replace(is_read_only=True))
    assert (job.failed, project.api.comments, "test_model" in job.summary) == ([], [], True)
    assert '::warning title=pytest-mlx::No comment: give this job the permission "pull-requests' in job.log
    project.api.is_down = True
    assert Job(project, WORKFLOW, "publish", event).failed == ["Comment on the pull request"]


def test_saving_survives_a_refused_push_and_a_rerun(project):
    first, second = project.push(), project.push()
    upload(project, first, new="first.json")
    upload(project, second, new="second.json")
    assert Job(project, WORKFLOW, "publish", first).failed == []
    hook = project.origin / "hooks" / "pre-receive"
    hook.write_text('#!/bin/sh\nrm "$0"\nexit 1\n')
    hook.chmod(0o755)
    assert [Job(project, WORKFLOW, "publish", second).failed for _ in range(2)] == [[], []]
    assert not hook.exists()
    assert project.saved_runs() == ["first.json", "second.json"]


def test_an_unreachable_remote_is_not_taken_for_an_empty_history(project):
    event = project.push()
    upload(project, event, new="first.json")
    shutil.rmtree(project.origin)
    job = Job(project, WORKFLOW, "publish", event)
    assert job.failed == ["Save the runs"]
    assert not (job.temp / "mlx-report.html").exists()


@pytest.mark.parametrize("step", ["Install pytest-mlx alone", "Draw the report"])
def test_the_runs_are_saved_whatever_fails_later(project, step):
    event = project.push()
    upload(project, event, new="first.json")
    assert Job(project, WORKFLOW, "publish", event, ends={step: "failure"}).failed == [step]
    assert project.saved_runs() == ["first.json"]


def test_a_merge_queue_is_compared_with_its_base_and_neither_saved_nor_commented_on(project, arguments_only):
    base = project.push().context["sha"]
    for layers in (2, 3, 4):
        project.commit(project.model(layers))
    event = project.merge_group()
    words = pytest_arguments(Job(project, WORKFLOW, "time", event, arguments_only))
    assert (f"--mlx-against={base}" in words, "--mlx-save" in words) == (True, False)
    assert Job(project, WORKFLOW, "publish", event).failed == project.api.comments == []
