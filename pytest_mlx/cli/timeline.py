"""pytest-mlx timeline: the working tree's benchmarks at each commit of a range, and their steps."""

import argparse
import hashlib
import importlib.metadata
import itertools
import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_mlx.cli import commit_options
from pytest_mlx.cli.commit_options import describe_result, say
from pytest_mlx.files import decode, read_json_object, to_json, write_atomically
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.driver import Limits
from pytest_mlx.paired.timeline import Measured, Timeline, is_step
from pytest_mlx.report.formatting import one_line, signed_percent
from pytest_mlx.report.wording import describe_interval
from pytest_mlx.repository import Repository
from pytest_mlx.results.result_file import MAX_FILE_BYTES, dump_run

FOLDER = ".mlx-timeline"  # has the last timeline's result files, and hidden below them all that was measured
_VARIABLES = ("MLX_", "PYTEST_MLX_", "PYTEST_ADDOPTS", "PYTHONPATH")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="OLD..NEW", help="the first and last commit; NEW defaults to HEAD")
    commit_options.add_arguments(parser, time_flag="--against-time")
    parser.add_argument("--time", action="store_true", help="also time each commit, in turns with the first")


def run(arguments: argparse.Namespace) -> int:
    project = commit_options.Setup(arguments, timed=arguments.time)
    titles = _titles(project.repository, arguments.range)
    timeline, interrupted, folder = None, False, project.project.rootdir / FOLDER
    try:
        with project.commits() as commits:
            timeline = Timeline(commits, project.limits, project.tolerance)
            _measure(
                timeline, commits, folder, _circumstances(commits, project.limits, next(iter(titles))), titles
            )
    except KeyboardInterrupt:
        interrupted = True
    if timeline and timeline.measured:
        print(*_steps(timeline, titles), *_notes(timeline, titles), *_totals(timeline, titles), sep="\n")
    if timeline and timeline.points:
        print(f"To draw it: pytest-mlx report {shlex.quote(os.path.relpath(folder))}")
    if interrupted:
        say("Interrupted. The same command goes on from here.")
        return commit_options.INTERRUPTED
    return 0 if timeline and _ran_twice(timeline) else 1


def _titles(repository: Repository, typed: str) -> dict[str, str]:
    """Return the commits of a range, the oldest first, each with its short name and subject."""
    old, dots, new = map(str.strip, typed.partition(".."))
    if not (old and dots) or new.startswith("."):
        raise ValueError(f"{typed!r} is not a range such as v1.2..main or HEAD~20..")
    first, last = repository.commit(old), repository.commit(new or "HEAD")
    descendants = repository.commits_between(first, last)
    line = [last]
    while (parent := descendants[line[-1]][0]) in descendants:
        line.append(parent)
    return {commit: one_line(repository.describe(commit, "%h %s")) for commit in (first, *reversed(line))}


def _circumstances(commits: Commits, limits: Limits, first: str) -> str:
    """Return a digest of what a commit's figures depend on, besides the commit."""
    run, invocation = commits.run, commits.invocation
    facts = [
        first,
        [commits.tests, commits.digest(), invocation.arguments, invocation.folder_first],
        [invocation.options, limits.seconds, limits.timed],
        [machine_key(run.hardware), run.versions, run.method],
        sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions()),
        {name: text for name, text in os.environ.items() if name.startswith(_VARIABLES)},
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _measure(
    timeline: Timeline, commits: Commits, folder: Path, circumstances: str, titles: Mapping[str, str]
) -> None:
    write_atomically(folder / ".gitignore", "*\n")
    for file in folder.glob("commit-*.json"):
        file.unlink()
    start, fresh = time.monotonic(), 0
    for number, (commit, title) in enumerate(titles.items(), 1):
        file = folder / ".measured" / circumstances / f"{commit}.json"
        measured = _kept(file)
        if measured and measured.follows == timeline.last_commits():
            say(f"[{number}/{len(titles)}] {title} (measured earlier)")
        else:
            minutes = fresh and (time.monotonic() - start) / fresh * (len(titles) - number + 1) / 60
            say(f"[{number}/{len(titles)}] {title}" + (f" (about {minutes:.1f} min left)" if fresh else ""))
            crashes = commits.crashes
            measured = timeline.measure(commit)
            if commits.crashes == crashes:
                write_atomically(file, to_json(measured))
            fresh += 1
            for name, note in measured.notes.items():
                if not timeline.measured or timeline.measured[-1].notes.get(name) != note:
                    say(f"  {one_line(f'{name}: {note}')}")
        timeline.add(measured)
        if measured.run.results:
            write_atomically(folder / f"commit-{commit}.json", dump_run(measured.run))


def _kept(file: Path) -> Measured | None:
    try:
        return decode(file, read_json_object(file, MAX_FILE_BYTES), Measured)
    except ValueError:  # missing or damaged
        return None


def _ran_twice(timeline: Timeline) -> bool:
    return sum(bool(measured.run.results) for measured in timeline.measured) > 1


def _steps(timeline: Timeline, titles: Mapping[str, str]) -> Iterator[str]:
    last: dict[str, int] = {}  # where each benchmark last ran
    found = 0
    for index, measured in enumerate(timeline.measured):
        lines = []
        for result in measured.run.results:
            since, last[result.id] = last.get(result.id, index), index
            if not is_step(result.findings):
                continue
            lines += describe_result(result)
            if index - since > 1:
                skipped = _span(titles, since + 1, index - 1)
                lines.append(
                    f"    could not tell this commit from {skipped}, where the benchmark did not run"
                )
        if lines:
            found += 1
            yield from (titles[str(measured.run.commit)], *lines, "")
    if not _ran_twice(timeline):
        yield "Could not tell: the benchmarks ran at fewer than two commits."
    else:
        yield f"Steps at {found} of {len(timeline.measured) - 1} commits."


def _notes(timeline: Timeline, titles: Mapping[str, str]) -> Iterator[str]:
    """Yield each note once for all the commits in a row that have it."""
    for name in dict.fromkeys(name for measured in timeline.measured for name in measured.notes):
        notes = enumerate(measured.notes.get(name) for measured in timeline.measured)
        for note, group in itertools.groupby(notes, key=lambda pair: pair[1]):
            if note:
                indices = [index for index, _ in group]
                yield one_line(f"{name}, at {_span(titles, indices[0], indices[-1])}: {note}")


def _totals(timeline: Timeline, titles: Mapping[str, str]) -> Iterator[str]:
    """Yield each benchmark's whole change, which includes steps too small to list."""
    order = list(titles)
    for name, points in timeline.points.items():
        first, last = (order.index(str(point.run.commit)) for point in (points[0], points[-1]))
        findings = timeline.counts_between(points[-1], points[0])
        changes = [
            f"work {signed_percent(one.change)}"
            for one in findings
            if one.metric == "work" and one.change is not None
        ]
        if interval := timeline.measured[last].against_first.get(name):
            changes.append(f"time {describe_interval(interval)}")
        if changes and first < last:
            yield f"{one_line(name)}, over {_span(titles, first, last)}: {', '.join(changes)}"


def _span(titles: Mapping[str, str], first: int, last: int) -> str:
    names = [title.split()[0] for title in titles.values()]
    return names[first] if first == last else f"{names[first]} to {names[last]}"
