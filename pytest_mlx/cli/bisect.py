"""pytest-mlx bisect: the first commit at which a benchmark is slower than at a good one."""

import argparse

from pytest_mlx.cli import commit_options
from pytest_mlx.judge.bisection import first_slow
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.driver import Limits
from pytest_mlx.paired.timeline import why_uncompared
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.wording import describe_interval
from pytest_mlx.results.records import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit at which the benchmark is fast")
    parser.add_argument("bad", metavar="BAD", help="a later one at which it is slower")
    commit_options.add_arguments(parser, time_flag="--time")


def run(arguments: argparse.Namespace) -> int:
    project = commit_options.Setup(arguments, timed=True)
    good, bad = (project.repository.commit(ref.strip()) for ref in (arguments.good, arguments.bad))
    parents = project.repository.commits_between(good, bad)
    try:
        with project.commits() as commits:
            return _search(commits, project.limits, good, parents)
    except KeyboardInterrupt:
        return commit_options.INTERRUPTED


def _search(commits: Commits, limits: Limits, good: str, parents: dict[str, list[str]]) -> int:
    def title(commit: str) -> str:
        return one_line(commits.repository.describe(commit, "%h %s"))

    def compare_worst(base: str, commit: str) -> Result:
        own = worst.rate_of or worst.id
        results = commits.compare(base, commit, limits, [own])
        return results.get(worst.id) or Result(
            worst.id, None, findings=() if results[own].against else results[own].findings
        )

    def is_slow(commit: str) -> bool | None:
        print(title(commit), flush=True)
        return _report(compare_worst(good, commit))

    print(title(bad := list(parents)[-1]), flush=True)
    results = list(commits.compare(good, bad, limits).values())
    answers = list(map(_report, results))
    if not any(answers):
        if None in answers:
            print("Could not tell whether BAD is slower than GOOD.")
        else:
            print("No benchmark is slower at BAD than at GOOD, so there is nothing to search for.")
        return 1
    slower = (result for result in results if result.verdict == "slower")
    worst = max(slower, key=lambda result: result.change.estimate if result.change else 0)
    if len(suspects := first_slow(parents, is_slow)) > 1:
        print(f"Could not tell which of these {len(suspects)} commits is the first slow one:")
        print(*(f"  {title(commit)}" for commit in suspects), sep="\n")
        return 1
    print(f"The first slow commit is {title(suspects[0])}", flush=True)
    parent = next(commit for commit in parents[suspects[0]] if commit == good or commit in parents)
    if (step := compare_worst(parent, suspects[0])).against:
        print("Against its parent:", *commit_options.describe_result(step), sep="\n")
    return 0


def _report(result: Result) -> bool | None:
    """Print a comparison, and return whether it was slower; None if it could not tell."""
    if not result.change:
        print(one_line(f"  {result.id}: could not tell: {why_uncompared(result)}"))
        return None
    note = f"; {result.reason}" if result.reason else ""
    print(
        f"  {one_line(f'{result.id}: {result.verdict}, {describe_interval(result.change)}{note}')}",
        flush=True,
    )
    return None if result.verdict in ("inconclusive", "unknown") else result.verdict == "slower"
