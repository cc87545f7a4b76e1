"""The commands that run the working tree's benchmarks on old commits: timeline and bisect."""

import contextlib
import itertools
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_mlx.cli import INTERRUPTED, Project
from pytest_mlx.files import decode, read_json_object, to_json, write_atomically
from pytest_mlx.judge.bisection import first_slow
from pytest_mlx.judge.work import compare_work, weights_for
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.driver import Limits
from pytest_mlx.paired.process import scratch_folder
from pytest_mlx.paired.sides import Invocation
from pytest_mlx.paired.timeline import Measured, Timeline, is_step, why_uncompared
from pytest_mlx.progress import Progress
from pytest_mlx.report.formatting import one_line, signed_percent
from pytest_mlx.report.wording import describe_interval, explain, plain
from pytest_mlx.repository import Repository
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Result
from pytest_mlx.results.result_file import MAX_FILE_BYTES, dump_run

FOLDER = ".mlx-timeline"  # has the last timeline's result files, and hidden below them all that was measured


@contextlib.contextmanager
def _commits(
    project: Project, repository: Repository, arguments: Namespace, timed: bool
) -> Iterator[Commits]:
    tolerance = project.setting("tolerance", arguments.tolerance, "--tolerance")
    seconds = project.setting("against_time", arguments.seconds, "--against-time")
    by_call = timed and project.setting("against_turns") == "call"
    words = (*arguments.pytest, *arguments.tests)
    options = {"tolerance": tolerance, "suite": "off", "profile": False}
    if timed and any(word.startswith("--mlx-estimate") for word in words):
        raise ValueError("an estimate cannot be timed")
    if timed:  # its counts are of what is timed
        options["cpu_named"] = True
    with scratch_folder() as scratch:
        invocation = Invocation(
            working_tree=repository.root,
            rootdir=project.rootdir,
            folder=Path.cwd(),
            # -k and its text are one word, lest the text be taken for a path.
            arguments=(*words, f"-k {arguments.k}") if arguments.k else words,
            test_paths=[word for word in words if not word.startswith("-")],
            environ=dict(os.environ),
            scratch=scratch,
            options=options,
            folder_first=getattr(sys.modules["__main__"].__spec__, "parent", None) == "pytest_mlx",
            source_folders=project.setting("against_source"),
            helpers=project.setting("against_helpers"),
        )
        yield Commits(invocation, Limits(seconds, timed, by_call, finds_steps=True), Progress(_say))


def _title(repository: Repository, commit: str) -> str:
    return one_line(repository.describe(commit, "%h %s"))


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _describe(result: Result) -> list[str]:
    """Return the benchmark's id, and under it the changes in time, work and memory, and their lines."""
    return [f"  {one_line(result.id)}", *(f"    {line}" for line in plain(explain(result.findings)))]


def timeline(arguments: Namespace) -> int:
    project = Project(arguments.tests)
    repository = Repository.around(project.rootdir)
    titles = {commit: _title(repository, commit) for commit in _first_parents(repository, arguments.range)}
    folder, status = project.rootdir / FOLDER, 0
    with _commits(project, repository, arguments, arguments.time) as commits:
        line = Timeline(commits)
        try:
            _measure(line, commits, folder, titles)
        except KeyboardInterrupt:
            status = INTERRUPTED

    steps = _print_steps(line, titles)
    if sum(bool(measured.run.results) for measured in line.measured) > 1:
        print(f"Steps at {steps} of {len(line.measured) - 1} commits.")
    elif not status:
        print("Could not tell: the benchmarks ran at fewer than two commits.")
        status = 1
    _print_notes(line)
    if line.points:
        print(f"To draw it: pytest-mlx report {shlex.quote(os.path.relpath(folder))}")
    if status == INTERRUPTED:
        _say("Interrupted. The same command goes on from here.")
    return status


def _first_parents(repository: Repository, typed: str) -> list[str]:
    """Return the commits of a range, the oldest first. A merged branch is one commit."""
    old, dots, new = map(str.strip, typed.partition(".."))
    if not (old and dots) or new.startswith("."):
        raise ValueError(f"{typed!r} is not a range such as v1.2..main or HEAD~20..")
    first, commit = repository.commit(old), repository.commit(new or "HEAD")
    parents = repository.commits_between(first, commit)
    line = []
    while commit in parents:
        line.append(commit)
        commit = parents[commit][0]
    return [first, *reversed(line)]


def _measure(line: Timeline, commits: Commits, folder: Path, titles: dict[str, str]) -> None:
    digest = commits.digest(next(iter(titles)))
    write_atomically(folder / ".gitignore", "*\n")
    for file in folder.glob("commit-*.json"):
        file.unlink()
    for index, (commit, title) in enumerate(titles.items()):
        file = folder / f".measured/{digest}/{commit}.json"
        _say(f"[{index + 1}/{len(titles)}] {title}")
        measured = None
        with contextlib.suppress(ValueError):  # missing or damaged
            measured = decode(file, read_json_object(file, MAX_FILE_BYTES), Measured)
        if not measured or measured.follows != line.last_commits():
            commits.has_crashed = False
            measured = line.measure(commit)
            if not commits.has_crashed:
                write_atomically(file, to_json(measured))
        line.add(measured)
        if measured.run.results:
            write_atomically(folder / f"commit-{commit}.json", dump_run(measured.run))


def _print_steps(line: Timeline, titles: dict[str, str]) -> int:
    """Return how many commits have a step."""
    found = 0
    for index, measured in enumerate(line.measured):
        lines = []
        for result in measured.run.results:
            if is_step(result.findings):
                lines += _describe(result)
                since = list(titles).index(str(measured.follows.get(result.id) or measured.run.commit))
                if index - since > 1:
                    skipped = _span(list(titles)[since + 1 : index])
                    lines.append(
                        f"    could not tell this commit from {skipped}, where the benchmark did not run"
                    )
        if lines:
            found += 1
            print(titles[str(measured.run.commit)], *lines, "", sep="\n")
    return found


def _print_notes(line: Timeline) -> None:
    """Print each note once for all the commits in a row that have it, and each benchmark's whole change."""
    for name in dict.fromkeys(name for measured in line.measured for name in measured.notes):
        notes = {measured.run.commit: measured.notes.get(name) for measured in line.measured}
        for note, commits in itertools.groupby(notes, notes.get):
            if note:
                print(one_line(f"{name}, at {_span(list(commits))}: {note}"))
    for name, points in line.points.items():
        before, now = (Measurement.stored(points[end], 0) for end in (0, -1))
        if now.work and points[1:]:
            work = compare_work([now], [before], weights_for(now.device, points[0].run.hardware), 0)
            if work.change is not None:
                span = _span([before.commit, now.commit])
                print(f"{one_line(name)}, over {span}: work {signed_percent(work.change)}")


def _span(commits: Sequence[str | None]) -> str:
    return " to ".join(dict.fromkeys(f"{commits[end]:.7}" for end in (0, -1)))


def bisect(arguments: Namespace) -> int:
    project = Project(arguments.tests)
    repository = Repository.around(project.rootdir)
    good, bad = (repository.commit(ref.strip()) for ref in (arguments.good, arguments.bad))
    parents = repository.commits_between(good, bad)

    def compare_worst(base: str, commit: str) -> Result:
        call, *rates = commits.compare(base, commit, [worst.rate_of or worst.id])
        lacking = Result(worst.id, None) if call.against else call
        return next((row for row in (call, *rates) if row.id == worst.id), lacking)

    def is_slow(commit: str) -> bool | None:
        print(_title(repository, commit), flush=True)
        return _report(compare_worst(good, commit))

    with _commits(project, repository, arguments, timed=True) as commits:
        print(_title(repository, bad), flush=True)
        results = list(commits.compare(good, bad))
        answers = list(map(_report, results))
        if not any(answers):
            if None in answers:
                print("Could not tell whether BAD is slower than GOOD.")
            else:
                print("No benchmark is slower at BAD than at GOOD, so there is nothing to search for.")
            return 1
        slower = itertools.compress(results, answers)
        worst = max(slower, key=lambda result: result.change.estimate if result.change else 0)
        suspects = first_slow(parents, is_slow)
        if len(suspects) > 1:
            print(f"Could not tell which of these {len(suspects)} commits is the first slow one:")
            for commit in suspects:
                print(f"  {_title(repository, commit)}")
            return 1
        print(f"The first slow commit is {_title(repository, suspects[0])}", flush=True)
        parent = next(commit for commit in parents[suspects[0]] if commit == good or commit in parents)
        step = compare_worst(parent, suspects[0])
    if step.against:
        print("Against its parent:", *_describe(step), sep="\n")
    return 0


def _report(result: Result) -> bool | None:
    """Print a comparison, and return whether it was slower; None if it could not tell."""
    if not result.change:
        print(one_line(f"  {result.id}: could not tell: {why_uncompared(result)}"))
        return None
    note = f"; {result.reason}" if result.reason else ""
    print(one_line(f"  {result.id}: {result.verdict}, {describe_interval(result.change)}{note}"), flush=True)
    return None if result.verdict in ("inconclusive", "unknown") else result.verdict == "slower"
