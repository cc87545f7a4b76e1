"""benchmarks/smoke.py finds scripts by itself, and fails when one does."""

import pytest

from benchmarks import smoke

WORKS = "import sys\nassert sys.argv[1:] == ['--smallest']\nprint('a figure')\n"


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        (WORKS, 0, "benchmarks.studies.new: passed"),
        ("print('a figure')\nraise KeyError('renamed')\n", 1, "KeyError: 'renamed'"),
        ("def main(): pass\n", 1, "It printed nothing."),
        ("NEEDS_GPU = True\nraise SystemExit(1)\n", 0, "benchmarks.studies.new: left out"),
    ],
)
def test_a_new_script(tmp_path, capsys, monkeypatch, source, status, words):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name, text in {"peers/old.py": WORKS, "studies/new.py": source}.items():
        script = tmp_path / "benchmarks" / name
        script.parent.mkdir(parents=True)
        script.write_text(text)
    assert smoke.main([], tmp_path) == status
    output = capsys.readouterr().out
    assert words in output
    assert "benchmarks.peers.old: passed" in output
