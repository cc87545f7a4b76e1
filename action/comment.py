"""Turn what collect.py has gathered into the text of the comment: comment.py RESULTS COMMIT LINK OUTPUT."""

import sys
from dataclasses import replace
from pathlib import Path

from pytest_mlx.files import BadFileError, write_atomically
from pytest_mlx.report.markdown import Runner, render_comment
from pytest_mlx.results.records import Finding
from pytest_mlx.results.result_file import read_run

HOW_TO_MEASURE = (
    "Both sides ran with the second version, so no verdict here covers the upgrade. To measure it, "
    "install your project, pytest-mlx and the first version in another environment, "
    "and add --mlx-against-python=FOLDER to the args of a job that times."
)
UNLISTED = (
    "**A runner may be missing, or from an earlier attempt:** GitHub did not list the jobs. "
    "The job that comments needs the permission `actions: read`."
)


def read(file: Path) -> str:
    return file.read_text("utf-8", "replace").strip() if file.is_file() else ""


def read_runner(status_file: Path, upgrades: list[str]) -> Runner:
    status, result_file = read(status_file), status_file.with_suffix(".json")
    try:
        run = read_run(result_file) if result_file.exists() else None
    except BadFileError as error:
        print(ascii(str(error)), file=sys.stderr)  # on one line, so that it cannot hold a workflow command
        run, status = None, "unreadable"
    if run and upgrades:
        gap = Finding("gate", "upgrade not measured", name=", ".join(upgrades), details=(HOW_TO_MEASURE,))
        run = replace(run, findings=(gap, *run.findings))
    return Runner(read(status_file.with_suffix(".title")), status, run)


def read_runners(results: Path) -> list[Runner]:
    """Return them all. Only the first that has an upgrade reports it."""
    runners, reported = [], set()
    for file in sorted(results.glob("*.status")):
        upgrades = [one for one in read(file.with_suffix(".upgrades")).splitlines() if one not in reported]
        reported.update(upgrades)
        runners.append(read_runner(file, upgrades))
    return runners


if __name__ == "__main__":
    results, commit, link, output = sys.argv[1:]
    text = render_comment(read_runners(Path(results)), commit, link)
    if (Path(results) / "unlisted").exists():
        title, _, rest = text.partition("\n")
        text = f"{title}\n\n{UNLISTED}\n{rest}"
    write_atomically(Path(output), text)
