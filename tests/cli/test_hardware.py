import json
import socket
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import pytest

from pytest_mlx.cli import main
from pytest_mlx.hardware import detect_hardware

MACHINES = Path(__file__).parents[1] / "data" / "machines"


@pytest.fixture
def output(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        assert main(["hardware", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


def test_a_raw_file_reads_back_as_this_machine_and_does_not_identify_it(output):
    raw = output("--raw")
    Path("machine.json").write_text(raw)
    assert json.loads(output("--json")) == asdict(detect_hardware())
    assert output("--from=machine.json", "--json") == output("--json")
    assert f'"{socket.gethostname()}"' not in raw
    assert "uuid" not in raw


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("github-m1-vm", ["Chip M1", "Virtual yes", "GPU cores unknown, at least 7", "Buffer limit 3.5 GiB"]),
        ("m5-pro-15-cpus", ["CPU cores 15 (5 Super, 10 Performance)", "Bandwidth 307 GB/s"]),
        ("rosetta-m4", ["Chip M4", "Rosetta yes: MLX needs an arm64 Python", "Memory unknown"]),
        ("asahi-m1", ["Chip Unknown (not an Apple Silicon Mac)", "Bandwidth unknown"]),
    ],
)
def test_for_people(output, name, lines):
    printed = {" ".join(line.split()) for line in output("--from", MACHINES / f"{name}.json").splitlines()}
    assert set(lines) <= printed


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytest.ini", "[pytest]\nmlx_chips =\n  M1: bandwidth=70\n"),
        ("pyproject.toml", '[tool.pytest.ini_options]\nmlx_chips = ["M1: bandwidth=70"]\n'),
    ],
)
def test_the_projects_chips_apply(output, name, content):
    Path(name).write_text(content)
    assert json.loads(output("--json", "--from", MACHINES / "m1-16gb.json"))["memory_bandwidth_gbs"] == 70


def test_a_bad_file_exits_2(tmp_path, capsys):
    (tmp_path / "new.json").write_text('{"format": 9}')
    assert main(["hardware", "--from", str(tmp_path / "new.json")]) == 2
    assert "new.json: has format 9" in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"pytest-mlx {version('pytest-mlx')}\n"
