"""The reports of one pytest run: the files it asked for, and GitHub's job summary and annotations."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_mlx.files import write_atomically
from pytest_mlx.options import Options
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.report.summary import summarize
from pytest_mlx.report.wording import plain
from pytest_mlx.results.records import Run

MAX_SUMMARY_BYTES = 2**20  # GitHub drops a step's whole summary above this
_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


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


def annotations(run: Run) -> list[str]:
    """Return a workflow command for each alert, on the line responsible, or else on the line of its test."""
    commands = []
    for entry in summarize(run).alerts:
        properties: dict[str, object] = {"title": entry.title}
        if result := entry.result:
            # In a trade, the lines that saved work are causes too.
            place = next((cause for cause in result.causes if cause.file and cause.size >= 0), result)
            properties = {"file": place.file, "line": place.file and place.line} | properties
        named = ",".join(
            f"{key}={one_line(str(value)).translate(_PROPERTY)}" for key, value in properties.items() if value
        )
        level = "error" if result and result.outcome == "failed" else "warning"
        commands.append(
            f"::{level} {named}::" + "\n".join(plain([entry.id, *entry.lines])).translate(_MESSAGE)
        )
    return commands


def _write_html(path: Path, run: Run, history: Path) -> None:
    from pytest_mlx.report.page import render_html
    from pytest_mlx.results.sources import load_runs

    warnings: list[str] = []
    stored = load_runs([history], warnings.append) if history.is_dir() else []
    write_atomically(path, render_html([*stored, run], warnings))


def _append_summary(path: Path, run: Run) -> None:
    with path.open("ab") as summary:
        gap = b"\n\n" if summary.tell() else b""
        text = render_markdown([run], MAX_SUMMARY_BYTES - summary.tell() - len(gap))
        if text:
            summary.write(gap + text.encode(errors="backslashreplace"))
