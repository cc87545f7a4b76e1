"""The commands that run the working tree's benchmarks on old commits: timeline and bisect."""

import contextlib
import hashlib
import importlib.metadata
import itertools
import json
import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from pytest_mlx.cli import INTERRUPTED, Project
from pytest_mlx.files import decode, read_json_object, to_json, write_atomically
from pytest_mlx.judge.bisection import first_slow
from pytest_mlx.machine import machine_key
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.driver import Limits
from pytest_mlx.paired.process import scratch_folder
from pytest_mlx.paired.sides import Invocation
from pytest_mlx.paired.timeline import Measured, Timeline, is_step, why_uncompared
from pytest_mlx.report.formatting import one_line, signed_percent
from pytest_mlx.report.wording import describe_interval, explain, plain
from pytest_mlx.repository import Repository
from pytest_mlx.results.records import Result
from pytest_mlx.results.result_file import MAX_FILE_BYTES, dump_run

FOLDER = ".mlx-timeline"  # has the last timeline's result files, and hidden below them all that was measured
_VARIABLES = ("MLX_", "PYTEST_MLX_", "PYTEST_ADDOPTS", "PYTHONPATH")


class _Setup(Project):
    """The repository and the settings, checked before anything runs."""

    def __init__(self, arguments: Namespace, timed: bool) -> None:
        super().__init__(arguments.tests)
        self.repository = Repository.around(self.rootdir)
        self.tolerance = self.setting("tolerance", arguments.tolerance, "--tolerance")
        seconds = self.setting("against_time", arguments.seconds, "the time limit")
        self.limits = Limits(seconds, timed, by_call=timed and self.setting("against_turns") == "call")
        words = (*arguments.pytest, *arguments.tests)
        options = {"tolerance": self.tolerance, "suite": "off", "profile": False}
        if timed and any(word.startswith("--mlx-estimate") for word in words):
            raise ValueError("an estimate cannot be timed")
        if timed:  # its counts are of what is timed
            options["cpu_named"] = True
        self._invocation = Invocation(
            working_tree=self.repository.root,
            rootdir=self.rootdir,
            folder=Path.cwd(),
            # -k and its text are one word, lest the text be taken for a path.
            arguments=(*words, f"-k {arguments.k}") if arguments.k else words,
            test_paths=[word for word in words if not word.startswith("-")],
            environ=os.environ,
            options=options,
            folder_first=getattr(sys.modules["__main__"].__spec__, "parent", None) == "pytest_mlx",
            source_folders=self.setting("against_source"),
            helpers=self.setting("against_helpers"),
        )

    @contextlib.contextmanager
    def commits(self) -> Iterator[Commits]:
        with scratch_folder() as scratch:
            yield Commits(self.repository, self._invocation, scratch, _say)

    def title(self, commit: str) -> str:
        return one_line(self.repository.describe(commit, "%h %s"))


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _describe(result: Result) -> list[str]:
    """Return the benchmark's id, and under it the changes in time, work and memory, and their lines."""
    return [f"  {one_line(result.id)}", *(f"    {line}" for line in plain(explain(result.findings)))]


def timeline(arguments: Namespace) -> int:
    setup = _Setup(arguments, arguments.time)
    titles = {commit: setup.title(commit) for commit in _first_parents(setup.repository, arguments.range)}
    folder, status = setup.rootdir / FOLDER, 0
    with setup.commits() as commits:
        line = Timeline(commits, setup.limits, setup.tolerance)
        try:
            _measure(line, commits, setup.limits, folder, titles)
        except KeyboardInterrupt:
            status = INTERRUPTED

    steps = _print_steps(line, titles)
    if sum(bool(measured.run.results) for measured in line.measured) > 1:
        print(f"Steps at {steps} of {len(line.measured) - 1} commits.")
    elif not status:
        print("Could not tell: the benchmarks ran at fewer than two commits.")
        status = 1
    _print_notes(line, titles)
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


def _measure(line: Timeline, commits: Commits, limits: Limits, folder: Path, titles: dict[str, str]) -> None:
    run, invocation = commits.run, commits.invocation
    # What a commit's figures depend on, besides the commit.
    facts = [
        next(iter(titles)),
        [commits.tests, commits.digest(), invocation.arguments, invocation.folder_first],
        [invocation.options, limits.seconds, limits.timed],
        [machine_key(run.hardware), run.versions, run.method],
        sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions()),
        {name: text for name, text in os.environ.items() if name.startswith(_VARIABLES)},
    ]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    write_atomically(folder / ".gitignore", "*\n")
    for file in folder.glob("commit-*.json"):
        file.unlink()
    start, fresh = time.monotonic(), 0
    for index, (commit, title) in enumerate(titles.items()):
        file = folder / f".measured/{digest[:16]}/{commit}.json"
        heading = f"[{index + 1}/{len(titles)}] {title}"
        measured = None
        with contextlib.suppress(ValueError):  # missing or damaged
            measured = decode(file, read_json_object(file, MAX_FILE_BYTES), Measured)
        if measured and measured.follows == line.last_commits():
            _say(f"{heading} (measured earlier)")
        else:
            if fresh:
                minutes = (time.monotonic() - start) / fresh * (len(titles) - index) / 60
                heading += f" (about {minutes:.1f} min left)"
            _say(heading)
            crashes = commits.crashes
            measured = line.measure(commit)
            if commits.crashes == crashes:
                write_atomically(file, to_json(measured))
            fresh += 1
            for name, note in measured.notes.items():
                if not line.measured or line.measured[-1].notes.get(name) != note:
                    _say(one_line(f"  {name}: {note}"))
        line.add(measured)
        if measured.run.results:
            write_atomically(folder / f"commit-{commit}.json", dump_run(measured.run))


def _print_steps(line: Timeline, titles: dict[str, str]) -> int:
    """Return how many commits have a step."""
    last: dict[str, int] = {}  # where each benchmark last ran
    found = 0
    for index, measured in enumerate(line.measured):
        lines = []
        for result in measured.run.results:
            since, last[result.id] = last.get(result.id, index), index
            if is_step(result.findings):
                lines += _describe(result)
                if index - since > 1:
                    skipped = _span(titles, since + 1, index - 1)
                    lines.append(
                        f"    could not tell this commit from {skipped}, where the benchmark did not run"
                    )
        if lines:
            found += 1
            print(titles[str(measured.run.commit)], *lines, "", sep="\n")
    return found


def _print_notes(line: Timeline, titles: dict[str, str]) -> None:
    """Print each note once for all the commits in a row that have it, and each benchmark's whole change."""
    for name in dict.fromkeys(name for measured in line.measured for name in measured.notes):
        first = 0
        for note, group in itertools.groupby(measured.notes.get(name) for measured in line.measured):
            stop = first + len(list(group))
            if note:
                print(one_line(f"{name}, at {_span(titles, first, stop - 1)}: {note}"))
            first = stop
    for name, points in line.points.items():
        first, last = (list(titles).index(str(points[end].run.commit)) for end in (0, -1))
        changes = [
            f"work {signed_percent(one.change)}"
            for one in line.counts_between(points[-1], points[0])
            if one.metric == "work" and one.change is not None
        ]
        interval = line.measured[last].against_first.get(name)
        if interval:
            changes.append(f"time {describe_interval(interval)}")
        if changes and first < last:
            print(f"{one_line(name)}, over {_span(titles, first, last)}: {', '.join(changes)}")


def _span(titles: dict[str, str], first: int, last: int) -> str:
    names = [title.split()[0] for title in titles.values()]
    return names[first] if first == last else f"{names[first]} to {names[last]}"


def bisect(arguments: Namespace) -> int:
    setup = _Setup(arguments, timed=True)
    good, bad = (setup.repository.commit(ref.strip()) for ref in (arguments.good, arguments.bad))
    parents = setup.repository.commits_between(good, bad)

    def compare_worst(base: str, commit: str) -> Result:
        own = worst.rate_of or worst.id
        results = commits.compare(base, commit, setup.limits, [own])
        return results.get(worst.id) or Result(
            worst.id, None, findings=() if results[own].against else results[own].findings
        )

    def is_slow(commit: str) -> bool | None:
        print(setup.title(commit), flush=True)
        return _report(compare_worst(good, commit))

    with setup.commits() as commits:
        print(setup.title(bad), flush=True)
        results = commits.compare(good, bad, setup.limits).values()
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
                print(f"  {setup.title(commit)}")
            return 1
        print(f"The first slow commit is {setup.title(suspects[0])}", flush=True)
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
