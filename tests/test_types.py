"""The public types, as a user's program and type checker see them."""

import re
from pathlib import Path

from mypy import api

import pytest_mlx

PROGRAM = """
from collections.abc import Iterator
from typing import assert_type

from pytest_mlx import Comparison, MLXBenchmark, Result

def scale(x: int, *, by: float = 1.0) -> float: return x * by
def tokens(count: int) -> Iterator[str]: yield "a"
async def fetch() -> int: return 1

def test(m: MLXBenchmark) -> None:
    m.configure(flops=3, max_memory="1MB", warmup=0.5)
    assert_type(m(scale, 1, by=2.0), float)
    assert_type(m(tokens, 2), list[str])
    assert_type(m.named("a")(fetch), int)
    assert_type(m.compare(scale, scale, 1), Comparison)
    assert_type(m.result, Result)
    m(scale)  # setup may supply the arguments
    m.configure(flop=3)  # wrong
    m.configure(cold="yes")  # wrong
    m(scale, "1")  # wrong
    m(scale, 1, times=2)  # wrong
    m.compare(scale, scale, "1")  # wrong
"""


def test_every_export_can_be_imported():
    assert [getattr(pytest_mlx, name).__name__ for name in pytest_mlx.__all__] == pytest_mlx.__all__


def test_mypy_rejects_just_the_wrong_calls(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[1])  # where `make lint` keeps mypy's cache
    (path := tmp_path / "program.py").write_text(PROGRAM)
    output = api.run([str(path)])[0]
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", output))) == wrong, output
