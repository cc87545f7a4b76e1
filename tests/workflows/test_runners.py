"""The comment has each runner once, whatever became of its job."""

import copy
import json

import pytest

from tests.workflows.github import Job
from tests.workflows.runners import FORK_WORKFLOW, WORKFLOW, bench, made_up_run, publish, upload


@pytest.fixture
def event(needs, project):
    needs("gh")
    project.push()
    project.commit(project.model(2))
    return project.pull_request()


@pytest.mark.parametrize(
    "ends",
    [{"Install the project": "failure"}, {"Install the project": "cancelled"}, {"Benchmark": "cancelled"}],
)
def test_the_only_runner_is_named_if_it_fails_to_install_or_times_out(project, event, ends):
    bench(project, event, made_up_run(), ends=ends)
    comment = publish(project, event)
    assert "MLX benchmarks: 1 runner failed\n" in comment
    assert "- `time`: " in comment


def test_the_survivors_do_not_speak_for_the_others(project, event):
    bench(project, event, made_up_run())
    project.api.add_job(event, "time (self-hosted, @team)", "cancelled")  # no machine took it
    project.api.add_job(event, "docs", "skipped")
    project.api.add_job(event, "lint", "failure")
    comment = publish(project, event)
    assert "MLX benchmarks: 2 runners failed; 1 new\n" in comment
    assert "- `time (self-hosted, @team)`: " in comment
    assert "MLX benchmarks: 1 runner failed; 1 new\n" in publish(project, event, {"jobs": "bench\r\n Time* "})
    assert "2 runners failed" in publish(project, event, {"jobs": "misspelt"})


def test_a_forks_run_that_timed_out_gets_its_comment(project, event):
    event = project.pull_request("stranger")
    project.api.add_job(event, "time", "cancelled")
    completed = project.completed(event)
    completed.context["event"]["workflow_run"]["conclusion"] = "cancelled"
    assert "- `time`: " in publish(project, completed, workflow=FORK_WORKFLOW)


def test_without_the_list_of_jobs_the_comment_says_that_one_may_be_missing(project, event):
    upload(project, event)
    workflow = copy.deepcopy(WORKFLOW)
    del workflow["jobs"]["publish"]["permissions"]["actions"]
    comment = publish(project, event, workflow=workflow)
    assert comment.index("`actions: read`") < comment.index("test_model")


def test_calls_of_a_reusable_workflow_are_kept_apart_and_a_rerun_replaces_only_its_own(project, event):
    bench(project, event, made_up_run("test_steady"), caller="one")
    bench(project, event, made_up_run("test_flaky", outcome="failed"), caller="two")
    bench(project, event, made_up_run("test_broken", outcome="failed"), caller="three")
    assert "MLX benchmarks: 2 failed, 1 new on 3 runners\n" in publish(project, event)
    again = project.run_again(event, ["two / time", "publish"])
    bench(project, again, made_up_run("test_flaky"), caller="two")
    assert "MLX benchmarks: 1 failed, 2 new on 3 runners\n" in publish(project, again)
    again = project.run_again(again, ["one / time", "publish"])
    bench(project, again, None, caller="one", ends={"Install the project": "failure"})
    comment = publish(project, again)
    assert ("- `one / time`: " in comment, "test_steady" in comment) == (True, False)


def test_the_linux_job_estimates_and_then_counts_even_if_the_estimate_fails(project, event):
    job = bench(project, event, made_up_run(outcome="failed"), "bench")
    estimated, counted = (json.loads(line) for line in job.log.splitlines() if line.startswith("["))
    assert set(estimated) - set(counted) == {"--mlx-estimate=M3 Max 64GB", estimated[3]}
    assert set(counted) - set(estimated) == {"--mlx-count-only", counted[3]}
    published = Job(project, WORKFLOW, "publish", event)
    assert sorted(file.name for file in published.temp.glob("mlx-results-*/*.json")) == [
        "bench-0-2.json",
        "bench-0.json",
    ]
    assert "MLX benchmarks: 2 failed on 2 runners\n" in project.api.comments[0]["body"]


def test_a_locked_pull_request_fails_nothing(project, event):
    upload(project, event)
    project.api.pulls[0]["locked"] = True
    job = Job(project, WORKFLOW, "publish", event)
    assert (job.failed, project.api.comments, "test_model" in job.summary) == ([], [], True)
    assert "No comment: the pull request is locked." in job.log
