"""GitHub Actions annotations, which show a regression on its guilty line, or else on the line of its test."""

from pytest_mlx.report import findings
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.records import Run

_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(run: Run) -> list[str]:
    """One workflow command a problem, each a single line."""
    commands = []
    for result, title, message in findings.problems(run):
        causes = result.causes if findings.is_regression(result) else ()
        # In a trade, the lines that saved work are causes too.
        guilty = (cause for cause in causes if cause.kind != "work" or result.work_verdict != "less")
        place = next((cause for cause in guilty if cause.file), result)
        properties = {"file": place.file, "line": place.file and place.line, "title": title}
        named = ",".join(
            f"{key}={one_line(str(value)).translate(_PROPERTY)}" for key, value in properties.items() if value
        )
        level = "error" if result.outcome == "failed" else "warning"
        lines = map(one_line, (result.id, *message.split("\n")))
        commands.append(f"::{level} {named}::" + "\n".join(lines).translate(_MESSAGE))
    return commands
