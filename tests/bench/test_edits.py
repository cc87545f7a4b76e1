"""A costly line that a change only calls or feeds is traced back to the edit."""

import runpy

import mlx.core as mx
import pytest

from pytest_mlx import count_work
from pytest_mlx.bench.edits import with_edits
from pytest_mlx.counting import count
from pytest_mlx.judge.pairs import compare_pairs
from pytest_mlx.judge.verdicts import Policy, judge
from pytest_mlx.judge.work import weights_for
from pytest_mlx.report.outputs import annotations
from pytest_mlx.report.wording import worded
from pytest_mlx.repository import Repository
from pytest_mlx.results.measurement import Measurement, to_results
from tests.judge.series import MAC, run
from tests.paired.conftest import Git

MODEL = """\
import mlx.core as mx

KEYS = 8

def attend(queries, keys):
    return queries @ keys.T

def keys_of(x):
    return mx.tanh(x[:KEYS])

def step(x):
    keys = keys_of(x)
    rows = 64
    for _ in range(1):
        y = attend(
            x[:rows],
            keys,
        )
    return y

def start(x):
    return step(shifted(x))

def shifted(x):
    return x + 1
"""


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("queries @ keys.T", "queries @ (keys.T @ keys) @ keys.T", 6),
        ("x[:rows],", "mx.broadcast_to(x[:rows], (64, 64, 256)),", 16),
        ("[:KEYS]", "[:256]", 9),
        ("rows = 64", "rows = 256", 13),
        ("KEYS = 8", "KEYS = 256", 3),
    ],
    ids=["the line itself", "its caller", "what feeds it", "the caller's Python", "a constant"],
)
def test_the_first_line_named_is_the_edit_and_not_a_harmless_one(tmp_path, monkeypatch, old, new, line):
    monkeypatch.setattr(count, "cpu_named", True)  # on Metal, arrays this small cost next to nothing
    git, file = Git(tmp_path), tmp_path / f"model_{line}.py"
    base = git.commit({file.name: MODEL})

    def counted(**fields):
        return [
            Measurement(
                "test", 0.05, work=count_work(runpy.run_path(file)["start"], mx.ones((256, 256))), **fields
            )
        ]

    before = counted(commit=base)
    file.write_text(MODEL.replace(old, new).replace("x + 1", "1 + x").replace("return y", "return  y"))
    now = counted()
    (result,) = to_results(now[0], judge(now, before, Policy(weights_for("cpu", MAC), compare_pairs)))
    result = worded(with_edits(result, Repository(tmp_path)))
    assert (result.work_verdict, result.causes[0].file, result.causes[0].line) == ("more", file.name, line)
    assert 6 in [cause.line for cause in result.causes]
    assert f"file={file.name},line={line}," in annotations(run(0, result))[0]
    assert not result.work.callers
