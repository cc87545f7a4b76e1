"""What timeline and bisect share: choosing the working tree's benchmarks, and how to judge them."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from pytest_mlx import values
from pytest_mlx.cli.folders import project_setup
from pytest_mlx.options import DEFAULT_AGAINST_SECONDS, DEFAULT_TOLERANCE, TURNS, split_paths
from pytest_mlx.paired.commits import Commits
from pytest_mlx.paired.experiment import Limits
from pytest_mlx.paired.process import scratch_folder
from pytest_mlx.paired.repository import Repository
from pytest_mlx.paired.sides import Invocation

T = TypeVar("T")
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


class Project:
    """The repository and the settings, checked before anything runs. Raises ValueError."""

    def __init__(self, arguments: argparse.Namespace, timed: bool) -> None:
        self._arguments = arguments
        self.rootdir, inifile, self._settings = project_setup(arguments.tests)
        self._settings_folder = inifile.parent if inifile else self.rootdir
        self.repository = Repository.around(self.rootdir)
        turns = self._setting("against_turns", lambda text: values.parse_choice(text, TURNS), "call")
        self.limits = Limits(
            self._setting("tolerance", values.parse_percent, DEFAULT_TOLERANCE, arguments.tolerance),
            self._setting("against_time", values.parse_number, DEFAULT_AGAINST_SECONDS, arguments.seconds),
            timed=timed,
            by_call=timed and turns == "call",
        )

    @contextlib.contextmanager
    def commits(self) -> Iterator[Commits]:
        arguments = self._arguments
        words = [*arguments.pytest, *arguments.tests]
        invocation = Invocation(
            working_tree=self.repository.root,
            rootdir=self.rootdir,
            folder=Path.cwd(),
            # -k and its text are one word, lest the text be taken for a path.
            arguments=(*words, f"-k {arguments.k}") if arguments.k else tuple(words),
            test_paths=[word for word in words if not word.startswith("-")],
            environ=os.environ,
            folder_first=getattr(sys.modules["__main__"].__spec__, "parent", None) == "pytest_mlx",
            source_folders=self._paths("against_source"),
            helpers=self._paths("against_helpers"),
        )
        with scratch_folder() as scratch:
            yield Commits(self.repository, invocation, scratch, say)

    def _paths(self, name: str) -> tuple[Path, ...]:
        return self._setting(name, lambda text: split_paths(text, self._settings_folder), ())

    def _setting(self, name: str, parse: Callable[[str], T], default: T, typed: str | None = None) -> T:
        if typed is not None:
            return parse(typed)
        if (value := self._settings.get(f"mlx_{name}")) in (None, "", []):
            return default
        try:
            return parse(",".join(map(str, value)) if isinstance(value, list) else str(value))
        except ValueError as error:
            raise ValueError(f"mlx_{name}: {error}") from None
