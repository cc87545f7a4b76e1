"""What report and export share: they read runs from files and folders, and write other files."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_mlx.files import check_writable_file
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.listing import Warn
from pytest_mlx.results.records import Run


def typed_path(text: str) -> Path:
    """The shell leaves the ~ in --html=~/report.html alone."""
    return Path.home() / text[2:] if text.startswith("~/") else Path(text)


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        type=typed_path,
        metavar="SOURCE",
        help="Result files and history folders (default: the project's history).",
    )


def read_sources(
    sources: Sequence[Path], load: Callable[[Sequence[Path], Warn], list[Run]]
) -> tuple[list[Run], list[str]]:
    """The runs, and the warnings about files that were left out, which are printed too."""
    warnings: list[str] = []
    runs = load(sources, warnings.append)
    for warning in warnings:
        warn(warning)
    if not runs:
        raise ValueError(
            f"no runs in {', '.join(map(str, sources))}; pytest --mlx-bench --mlx-save stores one"
        )
    return runs, warnings


def check_output(path: Path, sources: Sequence[Path]) -> None:
    inside = any(path.resolve().is_relative_to(source.resolve()) for source in sources if source.is_dir())
    named = any(path.resolve() == source.resolve() for source in sources)
    if path.is_file() and (named or (inside and path.suffix.lower() == ".json")):
        raise ValueError(f"{path}: is one of the sources, and would be overwritten")
    try:
        check_writable_file(path)
    except OSError as error:
        raise ValueError(f"{path}: cannot be written ({error.strerror})") from None


def warn(message: str) -> None:
    print(f"pytest-mlx: warning: {one_line(message)}", file=sys.stderr)
