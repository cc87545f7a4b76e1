import csv
import json
from pathlib import Path

import pytest

from pytest_mlx.cli import main
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import dump_run


def save(name, day, chip, *results):
    Path(name).write_text(dump_run(Run(HardwareInfo(chip, 16, None, 8), results, f"2026-01-0{day}T00:00:00")))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("old.json", 1, "M1", Result("test_a", 1.0))
    slower = Result("test_a", 2.0, outcome="failed", verdict="slower", bandwidth_gbs=5.0)
    save("new.json", 2, "M1", slower, Result("test_wrong_output", 0.1, outcome="failed"))
    save("other.json", 3, "M2", Result("test_a", 3.0))
    save("untimed.json", 4, "M3")


def test_a_tracker_gets_the_latest_run_with_its_regressions_but_no_broken_test(capsys):
    assert main(["export", "new.json", "old.json", "--format=Bencher"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"test_a": {"latency": {"value": 2e9}, "bandwidth": {"value": 5.0}}}
    assert "test_wrong_output is left out" in printed.err


@pytest.mark.parametrize(("flags", "value"), [([], 2e9), (["--metric=rate"], 5.0)])
def test_github_action_benchmark_to_a_file(flags, value):
    assert (
        main(["export", "new.json", "--format=github-action-benchmark", "--output=out/data.json", *flags])
        == 0
    )
    assert [entry["value"] for entry in json.loads(Path("out/data.json").read_text())] == [value]


def test_csv_has_every_result_of_every_machine(capsys):
    assert main(["export", ".", "--format=csv"]) == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    found = [(row["machine"][:2], row["seconds"], row["outcome"]) for row in rows]
    assert found == [
        ("M1", "1.0", "passed"),
        ("M1", "2.0", "failed"),
        ("M1", "0.1", "failed"),
        ("M2", "3.0", "passed"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["new.json", "other.json", "--format=bencher"], "one machine at a time"),
        (["untimed.json", "--format=csv"], "timed nothing"),
        (["new.json", "--format=csv", "--metric=rate"], "--metric is for"),
        (["new.json", "--format=bencher", "--output=new.json"], "would be overwritten"),
    ],
)
def test_refusals(words, message, capsys):
    assert main(["export", *words]) == 2
    assert message in capsys.readouterr().err
