"""pytest-mlx timeline: the working tree's benchmarks at each commit of a range, and their steps."""

import argparse
import importlib.metadata
import itertools
import os
import shlex
import time
from collections.abc import Iterator, Mapping

from pytest_mlx.cli import commit_options
from pytest_mlx.cli.commit_options import say
from pytest_mlx.cli.timeline_folder import TimelineFolder
from pytest_mlx.machine.identity import machine_key
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.experiment import Limits
from pytest_mlx.paired.repository import Repository
from pytest_mlx.paired.timeline import Timeline
from pytest_mlx.report.commit_text import describe_result, is_step
from pytest_mlx.report.formatting import one_line, signed_percent
from pytest_mlx.report.verdict_text import describe_interval
from pytest_mlx.results.records import Result

_VARIABLES = ("MLX_", "PYTEST_MLX_", "PYTEST_ADDOPTS", "PYTHONPATH")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="OLD..NEW", help="the first and last commit; NEW defaults to HEAD")
    commit_options.add_arguments(parser, time_flag="--against-time")
    parser.add_argument("--time", action="store_true", help="also time each commit, in turns with the first")


def run(arguments: argparse.Namespace) -> int:
    project = commit_options.Project(arguments, timed=arguments.time)
    titles = _titles(project.repository, arguments.range)
    timeline, interrupted = None, False
    try:
        with project.commits() as commits:
            timeline = Timeline(commits, project.limits)
            folder = TimelineFolder(
                project.rootdir, _circumstances(commits, project.limits, next(iter(titles)))
            )
            _measure(timeline, folder, titles)
    except KeyboardInterrupt:
        interrupted = True
    if timeline and timeline.measured:
        print(*_steps(timeline, titles), *_notes(timeline, titles), *_totals(timeline, titles), sep="\n")
    if timeline and timeline.points:
        print(f"To draw it: pytest-mlx report {shlex.quote(os.path.relpath(folder.path))}")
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


def _circumstances(commits: Commits, limits: Limits, first: str) -> object:
    """Return what a commit's figures depend on, besides the commit."""
    run, invocation = commits.run, commits.invocation
    return [
        first,
        [commits.tests, commits.digest(), invocation.arguments, invocation.folder_first],
        [limits.tolerance, limits.seconds, limits.timed],
        [machine_key(run.hardware), run.versions, run.method],
        sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions()),
        {name: text for name, text in os.environ.items() if name.startswith(_VARIABLES)},
    ]


def _measure(timeline: Timeline, folder: TimelineFolder, titles: Mapping[str, str]) -> None:
    start, fresh = time.monotonic(), 0
    for number, (commit, title) in enumerate(titles.items(), 1):
        if measured := folder.load(commit):
            say(f"[{number}/{len(titles)}] {title} (measured earlier)")
        else:
            minutes = fresh and (time.monotonic() - start) / fresh * (len(titles) - number + 1) / 60
            say(f"[{number}/{len(titles)}] {title}" + (f" (about {minutes:.1f} min left)" if fresh else ""))
            folder.keep(measured := timeline.measure(commit))
            fresh += 1
            for name, note in measured.notes.items():
                if not timeline.measured or timeline.measured[-1].notes.get(name) != note:
                    say(f"  {one_line(f'{name}: {note}')}")
        timeline.add(measured)
        folder.publish(measured)


def _ran_twice(timeline: Timeline) -> bool:
    return sum(bool(measured.run.results) for measured in timeline.measured) > 1


def _steps(timeline: Timeline, titles: Mapping[str, str]) -> Iterator[str]:
    last: dict[str, tuple[int, Result]] = {}
    found = 0
    for index, measured in enumerate(timeline.measured):
        lines = []
        for result in measured.run.results:
            since, before = last.get(result.id, (index, result))
            last[result.id] = index, result
            if before.workload != result.workload:
                names = [
                    name
                    for name in before.workload | result.workload
                    if before.workload.get(name) != result.workload.get(name)
                ]
                lines += [*describe_result(result), one_line(f"    its workload changed: {', '.join(names)}")]
            elif is_step(result):
                lines += describe_result(result)
            else:
                continue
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
        changes = []
        if points[-1].result.work:
            work = timeline.work_change(points[-1].result, points[0].result).estimate
            changes += [] if work is None else [f"work {signed_percent(work)}"]
        if interval := timeline.measured[last].against_first.get(name):
            changes.append(f"time {describe_interval(interval)}")
        if changes and first < last:
            yield f"{one_line(name)}, over {_span(titles, first, last)}: {', '.join(changes)}"


def _span(titles: Mapping[str, str], first: int, last: int) -> str:
    names = [title.split()[0] for title in titles.values()]
    return names[first] if first == last else f"{names[first]} to {names[last]}"
