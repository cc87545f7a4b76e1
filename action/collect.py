"""Match the runners' uploads with the workflow's jobs: collect.py UPLOADS RESULTS RUN_ID PATTERNS.

RESULTS gets NAME.status and NAME.title for each runner, beside its other files. A job that failed without
saying so in an upload counts as a runner too. If GitHub does not list the jobs, RESULTS gets `unlisted`.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    id: int
    name: str
    run_attempt: int
    started_at: str | None
    conclusion: str | None  # None while it runs

    def is_copy_of(self, other: "Job") -> bool:
        """A re-run lists the jobs that it does not repeat under new ids, with their first start."""
        return (self.name, self.started_at) == (other.name, other.started_at)


def list_jobs(run_id: str) -> list[Job]:
    """Return the jobs of every attempt; none if GitHub refuses."""
    repository = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}"
    url = f"{repository}/actions/runs/{run_id}/jobs?filter=all&per_page=100"
    query = f".jobs[] | {{{', '.join(Job._fields)}}}"
    done = subprocess.run(["gh", "api", "--paginate", url, "--jq", query], stdout=subprocess.PIPE)
    if done.returncode:
        return []
    return [Job(**json.loads(line)) for line in done.stdout.splitlines()]


def latest(jobs: list[Job]) -> list[Job]:
    attempts = {job.name: job.run_attempt for job in sorted(jobs, key=lambda job: job.run_attempt)}
    return [job for job in jobs if job.run_attempt == attempts[job.name]]


def matching(jobs: list[Job], patterns: str) -> list[Job]:
    wanted = [line.strip().casefold() for line in patterns.splitlines()]
    found = [job for job in jobs if any(fnmatchcase(job.name.casefold(), one) for one in wanted)]
    if jobs and not found:
        print("::warning title=pytest-mlx::The input jobs matches no job's name, so all jobs count.")
    return found or jobs


def read(file: Path) -> str:
    return file.read_text("ascii", "replace").strip() if file.is_file() else ""


def add_runner(results: Path, name: str, title: str, status: str) -> str:
    """Write its status and title under a name that no other runner has, and return that name."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    name = next(one for one in names if not (results / f"{one}.status").exists())
    (results / f"{name}.status").write_text(f"{status}\n", "utf-8")
    (results / f"{name}.title").write_text(title, "utf-8", "replace")
    return name


def collect(uploads: Path, results: Path, jobs: list[Job], patterns: str) -> None:
    by_id, current = {str(job.id): job for job in jobs}, latest(jobs)
    status_files = sorted(file for file in uploads.rglob("*.status") if file.is_file())
    owners = {file: by_id.get(read(file.with_suffix(".job"))) for file in status_files}
    explained = []
    for file, job in owners.items():
        if job and not any(one.is_copy_of(job) for one in current):
            continue  # it has been run again
        status, title = read(file), file.stem
        if job:
            is_alone = list(owners.values()).count(job) == 1
            title = job.name if is_alone else f"{job.name}: {file.stem}"
            if status not in ("0", "skipped"):
                explained.append(job)
        name = add_runner(results, file.stem, title, status)
        for suffix in (".json", ".upgrades"):
            if file.with_suffix(suffix).is_file():
                shutil.copyfile(file.with_suffix(suffix), results / f"{name}{suffix}")

    for job in matching(current, patterns):
        has_failed = job.conclusion not in (None, "success", "skipped")
        if has_failed and not any(job.is_copy_of(one) for one in explained):
            add_runner(results, "job", job.name, "stopped")
    if not jobs:
        print('::warning title=pytest-mlx::The jobs cannot be listed. Does this one have "actions: read"?')
        (results / "unlisted").touch()


if __name__ == "__main__":
    uploads, results, run_id, patterns = sys.argv[1:]
    collect(Path(uploads), Path(results), list_jobs(run_id), patterns)
