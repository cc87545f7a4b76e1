import dataclasses
import functools
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx import nn

from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.workload_identity import identify, own_code


@dataclasses.dataclass
class Shape:
    rows: int


class Plain:
    def __init__(self, rows):
        self.rows = rows


def times(factor):
    def scale(a):
        return a * factor

    return scale


def identity(parameter=None, argument=None):
    return identify({"case": parameter}, BenchmarkOptions(), {"0": argument})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (mx.float16, mx.bfloat16),
        ((2, 3), (3, 2)),
        (Shape(1), Shape(2)),
        (mx.ones(2), mx.ones(3)),
        (mx.array(1), mx.array(2)),
        (Plain(1), Plain(2)),
        (mx.sin, mx.cos),
        (Plain(0.1), Plain(0.2)),
        (Plain(mx.float16), Plain(mx.float32)),
        (lambda a: a + a, lambda a: a * a),
        (lambda a: lambda b: a + b, lambda a: lambda b: a - b),
        [lambda a, n=n: a * n for n in (1, 2)],
        (times(1), times(2)),
        (mx.compile(lambda a: a + a), mx.compile(lambda a: a * a)),
        (nn.Dropout(0.1), nn.Dropout(0.5)),
        (nn.ReLU(), nn.GELU()),
        (nn.Linear(2, 2), nn.Linear(2, 3)),
        (eval("lambda a: a + 1"), eval("lambda a: a + 2")),
        (functools.partial(max, 1), functools.partial(max, 2)),
        ("x" * 500 + "a", "x" * 500 + "b"),
    ],
)
def test_other_parameters_are_another_workload(one, other):
    assert identity(one) != identity(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (object(), object()),
        (lambda: 1, lambda: 1),
        (lambda a: a + 1, lambda a: a + 1),
        (times(2), times(2)),
        (nn.TransformerEncoderLayer(4, 2), nn.TransformerEncoderLayer(4, 2)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (mx.ones(2), mx.zeros(2)),
        (Path("/runner/one/data.npy"), Path("/runner/two/data.npy")),
    ],
)
def test_what_differs_between_processes_does_not_count(one, other):
    assert identity(one) == identity(other)


def test_input_shapes_count_but_a_models_do_not():
    assert identity(argument=[mx.ones(2)]) != identity(argument=[mx.ones(3)])
    assert identity(argument=nn.Linear(2, 2)) == identity(argument=nn.Linear(3, 3))


SOURCE = """
import pytest
from lib import f, unused
SIZE, NAMES = 8, ()

@pytest.fixture
def weights():
    return make(SIZE)

def make(size):
    return [0] * size

def test_it(weights, scale):
    f(weights, 1)  # a comment

def test_other():
    unused(1)
"""
CONFTEST = "import pytest\n@pytest.fixture\ndef scale():\n    return 2\n"


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("a comment", "another", True),
        ("unused(1)", "unused(2)", True),
        ("f, unused", "f, g, unused", True),
        ("f(weights, 1)", "f(weights, 2)", False),
        ("8, ()", "4, ()", False),
        ("[0] * size", "[0]", False),
        ("return 2", "return 3", False),
        ("import f,", "import g as f,", False),
        ("def test_it", "@pytest.mark.skip\ndef test_it", False),
    ],
)
def test_a_benchmarks_own_code_is_what_it_uses(tmp_path, old, new, is_same):
    def digest(name, edit):
        (folder := tmp_path / name).mkdir()
        (folder / "test_it.py").write_text(edit(SOURCE))
        (folder / "conftest.py").write_text(edit(CONFTEST))
        place = {"path": folder / "test_it.py", "config": SimpleNamespace(rootpath=folder)}
        return own_code(
            SimpleNamespace(nodeid="test_it.py::test_it[a]", fixturenames=["weights", "scale"], **place)
        )

    assert (digest("base", str) == digest("change", lambda text: text.replace(old, new))) == is_same
