"""pytest-mlx report: an HTML or Markdown report from a history or result files."""

import argparse
import sys
from pathlib import Path

from pytest_mlx.cli.project import add_sources, check_output, default_history, read_sources, typed_path
from pytest_mlx.files import write_atomically
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.report.page import render_html
from pytest_mlx.results.sources import by_machine, load_for_trends

DEFAULT_HTML = Path("mlx-report.html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument(
        "--html", type=typed_path, metavar="FILE", help=f"Write the page (default: {DEFAULT_HTML})."
    )
    parser.add_argument(
        "--markdown", type=typed_path, metavar="FILE", help="Write each machine's latest run."
    )


def run(arguments: argparse.Namespace) -> int:
    sources = arguments.sources or [default_history()]
    html = arguments.html or (None if arguments.markdown else DEFAULT_HTML)
    for path in filter(None, (html, arguments.markdown)):
        check_output(path, sources)
    runs, warnings = read_sources(sources, load_for_trends)
    if arguments.markdown:
        write_atomically(arguments.markdown, render_markdown([group[-1] for group in by_machine(runs)]))
    if html:
        write_atomically(html, render_html(runs, warnings))
        print(f"Wrote {html}", file=sys.stderr)
    return 0
