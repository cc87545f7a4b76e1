"""What timeline and bisect share: choosing the working tree's benchmarks, and how to judge them."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_mlx.cli.project import Project
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.driver import Limits
from pytest_mlx.paired.process import scratch_folder
from pytest_mlx.paired.sides import Invocation
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.wording import explain, plain
from pytest_mlx.repository import Repository
from pytest_mlx.results.records import Result

INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser, time_flag: str) -> None:
    parser.add_argument("tests", nargs="*", metavar="TEST", help="test paths and ids, as pytest takes them")
    parser.add_argument("-k", metavar="TEXT", help="selects benchmarks, as pytest's -k does")
    parser.add_argument(
        "--tolerance",
        metavar="PCT",
        help="the smallest change in time or memory that counts (default: mlx_tolerance, else 5)",
    )
    parser.add_argument(
        time_flag,
        dest="seconds",
        metavar="SECONDS",
        help="the most to spend on an inconclusive commit (default: mlx_against_time, else 120)",
    )
    parser.add_argument(
        "--pytest", action="append", default=[], metavar="ARG", help="one more argument, like --pytest=-mslow"
    )


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def describe_result(result: Result) -> list[str]:
    """Return the benchmark's id, and under it the changes in time, work and memory, and their lines."""
    return [f"  {one_line(result.id)}", *(f"    {line}" for line in plain(explain(result.findings)))]


class Setup:
    """The repository and the settings, checked before anything runs. Raises ValueError."""

    def __init__(self, arguments: argparse.Namespace, timed: bool) -> None:
        self._arguments, self.project = arguments, Project(arguments.tests)
        setting = self.project.setting
        self.repository = Repository.around(self.project.rootdir)
        self.tolerance: float = setting("tolerance", arguments.tolerance, "--tolerance")
        seconds = setting("against_time", arguments.seconds, "the time limit")
        self.limits = Limits(seconds, timed, by_call=timed and setting("against_turns") == "call")

    @contextlib.contextmanager
    def commits(self) -> Iterator[Commits]:
        arguments = self._arguments
        words = [*arguments.pytest, *arguments.tests]
        invocation = Invocation(
            working_tree=self.repository.root,
            rootdir=self.project.rootdir,
            folder=Path.cwd(),
            # -k and its text are one word, lest the text be taken for a path.
            arguments=(*words, f"-k {arguments.k}") if arguments.k else tuple(words),
            test_paths=[word for word in words if not word.startswith("-")],
            environ=os.environ,
            options={"tolerance": self.tolerance, "suite": "off", "profile": False},
            folder_first=getattr(sys.modules["__main__"].__spec__, "parent", None) == "pytest_mlx",
            source_folders=self.project.setting("against_source"),
            helpers=self.project.setting("against_helpers"),
        )
        with scratch_folder() as scratch:
            yield Commits(self.repository, invocation, scratch, say)
