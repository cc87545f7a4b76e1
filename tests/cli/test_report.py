from pathlib import Path

import pytest

from pytest_mlx.cli import main
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import dump_run


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".mlx-bench").mkdir()
    for day, chip in enumerate(["M1", "M1", "M2"], 1):
        run = Run(
            HardwareInfo(chip, 16, None, 8), (Result(f"test_day{day}", 1.0),), f"2026-01-0{day}T00:00:00"
        )
        Path(f".mlx-bench/{day}.json").write_text(dump_run(run))


def test_by_default_the_history_becomes_a_page(capsys):
    Path(".mlx-bench/cut.json").write_text("{")
    assert main(["report"]) == 0
    assert "Machines side by side" in Path("mlx-report.html").read_text(encoding="utf-8")
    assert "warning: .mlx-bench/cut.json" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["report", "--markdown=out"], ["export", "--format=csv", "--output=out"]])
def test_the_projects_history_is_found_from_a_subfolder(words, monkeypatch):
    Path(".mlx-bench").rename("perf")
    Path("pytest.ini").write_text("[pytest]\nmlx_history = perf")
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    assert main(words) == 0
    assert "test_day3" in Path("out").read_text()


def test_markdown_has_each_machines_latest_run_once():
    assert main(["report", ".mlx-bench", ".mlx-bench/2.json", "--markdown=out/report.md"]) == 0
    text = Path("out/report.md").read_text()
    assert [text.count(f"test_day{day}") for day in (1, 2, 3)] == [0, 1, 1]
    assert not Path("mlx-report.html").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gone.json"], "gone.json: "),
        (["empty"], "no runs in empty"),
        (["--html=empty"], "empty: cannot be written (it is a folder, a device or a pipe)"),
        (["--html=.mlx-bench/1.json"], "would be overwritten"),
        ([".mlx-bench/1.json", "--markdown=.mlx-bench/1.json"], "would be overwritten"),
    ],
)
def test_bad_input_loses_nothing(words, message, capsys):
    Path("empty").mkdir()
    stored = Path(".mlx-bench/1.json").read_text()
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err
    assert Path(".mlx-bench/1.json").read_text() == stored
