"""Turn the runners' uploads into the text of the comment: comment.py RESULTS COMMIT LINK OUTPUT."""

import sys
from pathlib import Path

from pytest_mlx.files import BadFileError, write_atomically
from pytest_mlx.report.markdown import Runner, render_comment
from pytest_mlx.results.result_file import read_run


def read_runner(status_file: Path) -> Runner:
    status = status_file.read_text("ascii", "replace").strip()
    result_file = status_file.with_suffix(".json")
    try:
        run = read_run(result_file) if result_file.exists() else None
    except BadFileError as error:
        print(ascii(str(error)), file=sys.stderr)  # on one line, so that it cannot hold a workflow command
        run, status = None, "unreadable"
    return Runner(status_file.stem, status, run)


if __name__ == "__main__":
    results, commit, link, output = sys.argv[1:]
    runners = [read_runner(path) for path in sorted(Path(results).glob("*.status")) if path.is_file()]
    write_atomically(Path(output), render_comment(runners, commit, link))
