"""The pytest-mlx command. Each subcommand is a function of its name, imported once it is chosen."""

import argparse
import importlib.metadata
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_mlx.compat import find_setup
from pytest_mlx.machine.current import check_no_conflict
from pytest_mlx.options import DEFAULT_HISTORY, Setting, ini_setting, parse_path, read_setting
from pytest_mlx.report.formatting import one_line

BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141
ACTION_FORMAT = "github-action-benchmark"
DEFAULT_HTML = "mlx-report.html"
_AddArgument = Callable[..., argparse.Action]


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a test's name may not fit the terminal's encoding
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        check_no_conflict()
        status: int = pkgutil.resolve_name(arguments.function)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, OSError, pytest.UsageError, pytest.fail.Exception) as error:
        print(f"pytest-mlx: error: {error}", file=sys.stderr)
        return BAD_INPUT
    return status


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pytest-mlx", description="Hardware and benchmark results for MLX.")
    parser.add_argument(
        "--version", action="version", version=f"pytest-mlx {importlib.metadata.version('pytest-mlx')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(module: str, name: str, text: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text)
        own.set_defaults(function=f"{__name__}.{module}:{name}")
        return own

    hardware = command("hardware", "hardware", "Describe this machine, or a machine file.")
    form = hardware.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print HardwareInfo's fields.")
    form.add_argument("--raw", action="store_true", help="Print a machine file, as for a bug report.")
    hardware.add_argument("--from", dest="file", type=parse_path, help="Read this machine file.")

    add = command("tracking", "compare", "Compare two result files; exit 1 on a regression.").add_argument
    add("old", type=parse_path, metavar="OLD", help="A result file, pytest-benchmark's JSON, or a history.")
    add("new", type=parse_path, metavar="NEW", help="A result file, or pytest-benchmark's JSON.")
    add(
        "--tolerance",
        metavar="PCT",
        help="The smallest slowdown that counts (default: mlx_tolerance; else 5, or 20 for two files).",
    )
    add("--force", action="store_true", help="Compare even if the machines differ.")

    add = command("tracking", "accept", "Make an intended change the new baseline.").add_argument
    add("ids", nargs="*", metavar="ID", help="A benchmark's id, or its function, class or file.")
    add("--from", dest="source", type=parse_path, metavar="RESULT.json", help="The regressions in this file.")
    add("--reason", required=True, help="Why the change is intended.")
    add("--history", type=parse_path, metavar="DIR", help="The history (default: the project's).")

    add = command(
        "commits",
        "timeline",
        "Run the working tree's benchmarks on each commit of a range, and list their steps.",
    ).add_argument
    add("range", metavar="OLD..NEW", help="The first and last commit; NEW defaults to HEAD.")
    _add_benchmarks(add)
    add(
        "--estimate",
        dest="pytest",
        action="append",
        type="--mlx-estimate={}".format,
        metavar="MACHINE",
        help="Estimate each commit on that machine.",
    )
    add("--time", action="store_true", help="Also time each commit, in turns with the first.")

    add = command("commits", "bisect", "Find the first commit at which a benchmark is slower.").add_argument
    add("good", metavar="GOOD", help="A commit at which the benchmark is fast.")
    add("bad", metavar="BAD", help="A later one at which it is slower.")
    _add_benchmarks(add)

    def reader(name: str, text: str) -> _AddArgument:
        add = command("reports", name, text).add_argument
        add(
            "sources",
            nargs="*",
            type=parse_path,
            metavar="SOURCE",
            help="Result files, pytest-benchmark's JSON and histories (default: the project's history).",
        )
        return add

    add = reader("history", "Show trends, and where each step began.")
    add("--history", type=parse_path, metavar="DIR", help="One more history folder.")
    add("-k", metavar="TEXT", default="", help="Only benchmarks whose id contains this.")

    add = reader("report", "Write an HTML or Markdown report from a history or result files.")
    add("--html", type=parse_path, metavar="FILE", help=f"Write the page (default: {DEFAULT_HTML}).")
    add("--markdown", type=parse_path, metavar="FILE", help="Write each machine's latest run.")

    add = reader("export", "Convert results for github-action-benchmark, Bencher or a spreadsheet.")
    add(
        "--format",
        required=True,
        type=str.lower,
        choices=(ACTION_FORMAT, "bencher", "csv"),
        help="CSV has every run; the others have the latest.",
    )
    add(
        "--metric",
        type=str.lower,
        choices=("time", "rate"),
        help=f"For {ACTION_FORMAT}: time (default; customSmallerIsBetter) or rate (customBiggerIsBetter).",
    )
    add("--output", type=parse_path, metavar="FILE", help="Write here, not to standard output.")

    add = command(
        "reports", "coverage", "Name the tests that every runner skipped; exit 1 if there are any."
    ).add_argument
    add("files", nargs="+", type=parse_path, metavar="RESULT.json", help="Each runner's --mlx-json.")

    if words and words[0] in commands.choices:
        # Only a command's own parser takes paths that follow a flag, as in `bisect A B -k text tests/`.
        return commands.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def _add_benchmarks(add: _AddArgument) -> None:
    add("tests", nargs="*", metavar="TEST", help="Test paths and ids, as pytest takes them.")
    add("-k", metavar="TEXT", help="Selects benchmarks, as pytest's -k does.")
    add(
        "--tolerance",
        metavar="PCT",
        help="The smallest change in time or memory that counts (default: mlx_tolerance, else 5).",
    )
    add(
        "--against-time",
        dest="seconds",
        help="The most to spend on an inconclusive commit (default: mlx_against_time, else 120).",
    )
    add(
        "--pytest",
        action="append",
        default=[],
        metavar="ARG",
        help="One more argument, like --pytest=-mslow.",
    )


class Project:
    """The rootdir and settings that pytest would use from here, found without running any conftest.py."""

    def __init__(self, tests: Sequence[str] = ()) -> None:
        found = find_setup(Path.cwd(), list(tests))
        if found is None:
            warn("the project's settings cannot be read with this pytest")
        self.rootdir, self.inifile, self.ini = found or (Path.cwd(), None, {})

    def given(self, name: str, typed: str | None = None, flag: str = "") -> Setting | None:
        """Return what was typed after `flag`, or else the ini option."""
        if typed is not None:
            return Setting(typed, flag, Path.cwd())
        return ini_setting(
            name, self.ini.get(f"mlx_{name}"), self.inifile.parent if self.inifile else self.rootdir
        )

    def setting(self, name: str, typed: str | None = None, flag: str = "") -> Any:
        return read_setting(name, self.given(name, typed, flag))


def default_history() -> Path:
    project = Project()
    folder: Path = project.setting("history") or project.rootdir / DEFAULT_HISTORY
    # Warnings name its files, and end up in reports that people share.
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def warn(message: str) -> None:
    print(f"pytest-mlx: warning: {one_line(message)}", file=sys.stderr)
