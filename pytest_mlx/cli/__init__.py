"""The pytest-mlx command. Each subcommand is a module with add_arguments(parser) and run(arguments)."""

import argparse
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence

import pytest

from pytest_mlx.machine.current import check_no_conflict

__all__ = ["main"]

BAD_INPUT = 2
_COMMANDS = {
    "hardware": "Describe this machine, or a machine file.",
    "compare": "Compare two result files; exit 1 on a regression.",
    "history": "Show trends, and where each step began.",
    "timeline": "Run the working tree's benchmarks on each commit of a range, and list their steps.",
    "bisect": "Find the first commit at which a benchmark is slower.",
    "accept": "Make an intended change the new baseline.",
    "report": "Write an HTML or Markdown report from a history or result files.",
    "export": "Convert results for github-action-benchmark, Bencher or a spreadsheet.",
    "coverage": "Name the tests that every runner skipped; exit 1 if there are any.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="pytest-mlx", description="Hardware and benchmark results for MLX.")
    version = importlib.metadata.version("pytest-mlx")
    parser.add_argument("--version", action="version", version=f"pytest-mlx {version}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a test's name may not fit the terminal's encoding
    try:
        for name, text in _COMMANDS.items():
            command = commands.add_parser(name, help=text, description=text)
            if words[:1] == [name]:
                check_no_conflict()
                module = importlib.import_module(f"{__name__}.{name}")
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        # Only a command's own parser takes paths that follow a flag, as in `bisect A B -k text tests/`.
        chosen = commands.choices.get(words[0]) if words else None
        arguments = chosen.parse_intermixed_args(words[1:]) if chosen else parser.parse_args(words)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except (ValueError, OSError, pytest.UsageError) as error:
        print(f"pytest-mlx: error: {error}", file=sys.stderr)
        return BAD_INPUT
    return status
