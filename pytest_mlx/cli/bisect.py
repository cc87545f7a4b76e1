"""pytest-mlx bisect: the first commit at which a benchmark is slower than at a good one."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_mlx import values
from pytest_mlx.analysis.bisection import first_slow
from pytest_mlx.cli.folders import project_setup
from pytest_mlx.options import DEFAULT_AGAINST_SECONDS, DEFAULT_TOLERANCE
from pytest_mlx.paired import explanations
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.evidence import Evidence
from pytest_mlx.paired.experiment import Limits
from pytest_mlx.paired.process import scratch_folder
from pytest_mlx.paired.repository import Repository
from pytest_mlx.paired.sides import Invocation
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.verdict_text import describe_interval

_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit at which the benchmark is fast")
    parser.add_argument("bad", metavar="BAD", help="a later one at which it is slower")
    parser.add_argument(
        "-k", required=True, metavar="TEXT", help="selects the benchmark, as pytest's -k does"
    )
    parser.add_argument(
        "--tolerance",
        metavar="PCT",
        help="the smallest slowdown that counts (default: mlx_tolerance, else 5)",
    )
    parser.add_argument(
        "--time",
        metavar="SECONDS",
        help="the most to spend on an undecided commit (default: as for pytest, 120)",
    )
    parser.add_argument(
        "--pytest",
        action="append",
        default=[],
        metavar="ARG",
        help="one more argument, like --pytest=benchmarks",
    )


def run(arguments: argparse.Namespace) -> int:
    rootdir, _, settings = project_setup()
    tolerance = arguments.tolerance or settings.get("mlx_tolerance")
    seconds = arguments.time or settings.get("mlx_against_time")
    limits = Limits(
        DEFAULT_TOLERANCE if tolerance is None else values.parse_percent(tolerance),
        DEFAULT_AGAINST_SECONDS if seconds is None else values.parse_number(seconds),
    )
    repository = Repository.around(rootdir)
    good, bad = map(repository.commit, (arguments.good.strip(), arguments.bad.strip()))
    commits = repository.commits_between(good, bad)
    paths = [word for word in arguments.pytest if not word.startswith("-")]
    # -k and its text are one word, lest the text be taken for a path.
    invocation = Invocation(
        repository.root, rootdir, Path.cwd(), (*arguments.pytest, f"-k {arguments.k}"), paths, os.environ
    )
    try:
        with scratch_folder() as scratch:
            benchmarks = Commits(repository, invocation, scratch)
            if not benchmarks.tests:
                raise ValueError("-k selects no benchmark in the working tree")
            with benchmarks.side(good) as base:

                def compare(commit: str, only: Evidence | None) -> list[Evidence]:
                    with benchmarks.side(commit) as side:
                        if only is None:
                            experiment = benchmarks.time(base, side, limits)
                            ran = {evidence.test for evidence in experiment.benchmarks.values()}
                            missing = [
                                experiment.evidence(test, test)
                                for test in benchmarks.tests
                                if test not in ran
                            ]
                            return [*experiment.benchmarks.values(), *missing]
                        own = replace(limits, is_judged=only.id.__eq__)
                        return [benchmarks.time(base, side, own, [only.test]).evidence(only.id, only.test)]

                return _search(compare, repository, commits)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _search(
    compare: Callable[[str, Evidence | None], list[Evidence]],
    repository: Repository,
    commits: dict[str, list[str]],
) -> int:
    def describe(commit: str) -> str:
        return one_line(repository.describe(commit, "%h %s"))

    def report(evidence: Evidence) -> bool | None:
        """Print a comparison, and return whether it was slower; None if it cannot tell."""
        if evidence.gap:
            print(f"  {one_line(evidence.id)}: {one_line(explanations.reason(evidence) or '')}")
            return None
        verdict = evidence.verdict
        print(f"  {one_line(evidence.id)}: {verdict}, {describe_interval(evidence.interval)}")
        return None if verdict == "inconclusive" else verdict == "slower"

    def is_slow(commit: str) -> bool | None:
        print(describe(commit), flush=True)
        return report(*compare(commit, worst))

    print(describe(bad := list(commits)[-1]), flush=True)
    found = compare(bad, None)
    if not (slower := [one for one in found if report(one)]):
        print("No benchmark is shown to be slower at BAD than at GOOD, so there is nothing to search for.")
        return 1
    worst = max(slower, key=lambda one: one.interval.estimate)
    suspects = first_slow(commits, is_slow)
    if len(suspects) == 1:
        print(f"The first slow commit is {describe(suspects[0])}")
        return 0
    print(f"The first slow commit is one of these {len(suspects)}, which could not be told apart:")
    print(*(f"  {describe(commit)}" for commit in suspects), sep="\n")
    return 1
