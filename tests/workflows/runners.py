"""The example workflows, and ways to rehearse them without running a benchmark."""

import json
import shlex
import sys

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import dump_run
from tests.workflows.github import Job, load

WORKFLOW = load("examples/mlx-workflow.yml")
FORK_WORKFLOW = load("examples/mlx-fork-comment.yml")
FLEET = load("examples/mlx-fleet.yml")
_STAND_IN = """
import json, pathlib, sys
text, status = sys.argv[1:3]
words = sys.argv[5:]
if text:
    result = next(word for word in words if word.startswith("--mlx-json="))
    pathlib.Path(result.partition("=")[2]).write_text(text)
print(json.dumps(words))
sys.exit(int(status))
"""


def made_up_run(name="test_model", verdict="new", outcome="passed", **fields):
    result = Result(name, 1.0, outcome=outcome, verdict=verdict)
    return Run(HardwareInfo("M1", 8, 68.25, 8), (result,), **fields)


def write_stand_in(path, run=None):
    """Write an interpreter whose pytest prints its arguments, and gives `run` as its result."""
    status = int(bool(run) and run.results[0].outcome == "failed")
    pytest = [sys.executable, "-c", _STAND_IN, dump_run(run) if run else "", str(status)]
    path.parent.mkdir(parents=True, exist_ok=True)
    others = f'[ "$1 $2" = "-m pytest" ] || exec "{sys.executable}" "$@"'
    path.write_text(f'#!/bin/sh\n{others}\nexec {shlex.join(pytest)} "$@"\n')
    path.chmod(0o755)
    return path


def bench(project, event, run, name="time", inputs=None, **options):
    """Run a job of the first workflow, with a made-up result."""
    python = write_stand_in(project.folder / "python", run)
    return Job(project, WORKFLOW, name, event, {"python": str(python), **(inputs or {})}, **options)


def publish(project, event, inputs=None, workflow=WORKFLOW):
    """Return the comment. The report, which is slow to draw, is left out."""
    assert Job(project, workflow, "publish", event, inputs, ends={"Draw the report": "success"}).failed == []
    (comment,) = project.api.comments
    return comment["body"]


def pytest_arguments(job):
    assert job.failed == []
    return json.loads(job.log.splitlines()[-1])


def upload(project, event, name="test_model", new=None):
    """Leave what a runner would, with a made-up result."""
    folder = project.artifacts(event.context["run_id"]) / "mlx-result-bench-0"
    (folder / "new").mkdir(parents=True)
    (folder / "bench-0.status").write_text("0\n")
    for file in filter(None, ("bench-0.json", new and f"new/{new}")):
        (folder / file).write_text(dump_run(made_up_run(name)))
    return folder
