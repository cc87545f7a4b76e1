"""The reports of one pytest run: the files it asked for, and GitHub's job summary and annotations."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_mlx.files import write_atomically
from pytest_mlx.options import Options
from pytest_mlx.report.annotations import annotations
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.results.records import Run

MAX_SUMMARY_BYTES = 2**20  # GitHub drops a step's whole summary above this


def write_reports(
    run: Run, options: Options, environ: Mapping[str, str], echo: Callable[[str], None]
) -> list[str]:
    """Returns a message for each file that could not be written; the others are written all the same."""
    summary = environ.get("GITHUB_STEP_SUMMARY") if options.bench else None
    writers: list[tuple[Path | None, Callable[[Path], None]]] = [
        (options.markdown, lambda path: write_atomically(path, render_markdown([run]))),
        (options.html, lambda path: _write_html(path, run, options.history)),
        (Path(summary) if summary else None, lambda path: _append_summary(path, run)),
    ]
    errors = []
    for path, write in writers:
        try:
            if path:
                write(path)
        except (OSError, ImportError) as error:
            errors.append(f"{path}: cannot be written ({getattr(error, 'strerror', None) or error})")
    if environ.get("GITHUB_ACTIONS") == "true":
        for command in annotations(run):
            echo(command)
    return errors


def _write_html(path: Path, run: Run, history: Path) -> None:
    from pytest_mlx.report.page import render_html
    from pytest_mlx.results.sources import load_for_trends

    warnings: list[str] = []
    stored = load_for_trends([history], warnings.append) if history.is_dir() else []
    write_atomically(path, render_html([*stored, run], warnings))


def _append_summary(path: Path, run: Run) -> None:
    with path.open("ab") as summary:
        gap = b"\n\n" if summary.tell() else b""
        text = render_markdown([run], MAX_SUMMARY_BYTES - summary.tell() - len(gap))
        if text:
            summary.write(gap + text.encode(errors="backslashreplace"))
