"""Files that releases have stored, and the exact reports on them. After a change of wording: GOLDEN=write."""

import json
import os
from pathlib import Path

import pytest

from pytest_mlx.cli import main
from pytest_mlx.report.markdown import Runner, render_comment
from pytest_mlx.report.terminal import summary_lines
from pytest_mlx.results.result_file import dump_run, read_run

DATA = Path(__file__).parents[1] / "data"
HISTORY = DATA / "released/b045b5b/history"
RUNS = {
    "ad408c1": next(DATA.glob("history-format-1/*.json")),
    "6624896": DATA / "released/6624896/regressed.json",
    "history": max(HISTORY.glob("*.json")),
    "paired": DATA / "released/b045b5b/paired.json",
    "counted": DATA / "released/b045b5b/counted.json",
}


def check(name, text):
    file = DATA / "golden" / name
    if os.environ.get("GOLDEN") == "write":
        file.write_text(text, encoding="utf-8")
    assert text == file.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", RUNS)
def test_the_reports_of_a_run(name, tmp_path):
    run = read_run(RUNS[name])
    assert main(["report", str(RUNS[name]), f"--markdown={tmp_path / 'out.md'}"]) == 0
    parts = {
        "terminal": "\n".join(line for line, _ in summary_lines(run, 100, verbose=False)) + "\n",
        "markdown": (tmp_path / "out.md").read_text(encoding="utf-8"),
        "comment": render_comment([Runner("bench-0", "1", run)], "0123456789ab", "https://example.invalid"),
    }
    check(f"{name}.txt", "".join(f"======== {part}\n{text}" for part, text in parts.items()))


@pytest.mark.parametrize(
    ("name", "words", "status"),
    [
        ("history-command.txt", ["history", HISTORY], 0),
        ("compare-command.txt", ["compare", HISTORY, RUNS["history"]], 1),
        ("export.csv", ["export", HISTORY, "--format=csv"], 0),
        ("export-bencher.json", ["export", RUNS["paired"], "--format=bencher"], 0),
        ("export-rate.json", ["export", HISTORY, "--format=github-action-benchmark", "--metric=rate"], 0),
    ],
)
def test_the_commands(name, words, status, capsys):
    assert main(list(map(str, words))) == status
    check(name, capsys.readouterr().out.replace("\r\n", "\n"))


def holds(new, old):
    if isinstance(old, dict):
        return all(value in (None, {}, []) or holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_file_opens_whole(name):
    stored = json.loads(RUNS[name].read_bytes())
    opened = json.loads(dump_run(read_run(RUNS[name])))
    assert holds(opened, stored)
