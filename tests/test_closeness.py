import collections
import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from mlx import nn

from pytest_mlx import assert_close

KV, VK = collections.namedtuple("KV", "k v"), collections.namedtuple("VK", "v k")


@dataclasses.dataclass
class Output:
    logits: object
    cache: object = None


def failure(actual, expected, **tolerances):
    with pytest.raises(AssertionError) as raised:
        assert_close(actual, expected, **tolerances)
    return str(raised.value)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_the_default_allows_rounding_and_little_more(dtype):
    expected, step = mx.array([1, -64], dtype), mx.finfo(dtype).eps
    assert_close(expected * (1 + step), expected)
    assert "mismatch" in failure(expected * (1 + 32 * step), expected)


def test_the_failure_counts_and_locates():
    expected = np.array([[100, 1, 5], [0.5, 2, 3]], np.float32)
    actual = mx.array([[110.0, 1, 5], [1, 2, 3]])
    assert failure(actual, expected).splitlines() == [
        "actual: 2 of 6 elements mismatch (float32, rtol=1.3e-06, atol=1e-05)",
        "  largest absolute error: 10 at index (0, 0): 110.0, expected 100.0",
        "  largest relative error: 1 at index (1, 0): 1.0, expected 0.5",
    ]
    assert "at index (0, 1): 1.0, expected 0.5" in failure(actual.T, expected.T)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (mx.arange(3), np.arange(3, dtype=np.int32)),
        (mx.array([0.1, 0.2], mx.bfloat16), [0.1, 0.2]),
        (mx.array(0.1), 0.1),
        (0.1 + 0.2, 0.3),
        (mx.array([np.inf, -np.inf]), mx.array([np.inf, -np.inf])),
        (mx.array([1 + 2j]), np.array([1 + 2j], np.complex64)),
        (mx.array([True]), np.array([True])),
        (mx.zeros((0, 3)), mx.zeros((0, 3))),
        ({"a": [mx.ones(2), None], "b": "text"}, {"b": "text", "a": (mx.ones(2), None)}),
        (Output(mx.ones(2)), Output(mx.ones(2))),
        (nn.RMSNorm(2).parameters(), {"weight": [1, 1]}),
    ],
)
def test_close(actual, expected):
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (mx.ones((3, 1)), mx.ones(3), "the shape is (3, 1), expected (3,)"),
        (mx.ones(3), 1.0, "the shape is (3,), expected ()"),
        (mx.ones(1, mx.bfloat16), mx.ones(1), "the dtype is bfloat16, expected float32"),
        (mx.ones(1), np.ones(1), "the dtype is float32, expected float64"),
        (mx.array([1, np.nan]), mx.array([1, np.nan]), "error: nan at index (1,)"),
        (mx.array([1.0]), mx.array([np.inf]), "1 of 1 elements"),
        (mx.array([1], mx.uint8), mx.array([2], mx.uint8), "absolute error: 1 "),
        (np.array([2**62]), np.array([2**62 + 1]), "absolute error: 1 "),
        (mx.array(np.int64(2**53 + 1)), float(2**53), "absolute error: 1:"),
        (mx.array(np.array([2**53, 1])), [2**53 + 1, 1.0], "absolute error: 1 "),
        (2**70, 2**70 + 1, "absolute error: 1:"),
        (mx.array([1.0, 2.0]), [2**70, np.inf], "2 of 2 elements"),
        (KV(k=1, v=2), VK(k=2, v=1), "actual.k: 1 of 1"),
        (KV(1, 2), collections.namedtuple("KW", "k w")(1, 2), "actual.w is missing"),
        (mx.array([1]), [1.5], "absolute error: 0.5 "),
        (mx.array([True]), mx.array([False]), "True, expected False"),
        ([mx.ones(1)], [], "actual[0] was not expected"),
        ({"a": 1}, {"b": 1}, "actual['b'] is missing\nactual['a'] was not expected"),
        ({"a": [0, Output(1.0)]}, {"a": [0, Output(2.0)]}, "actual['a'][1].logits: 1 of 1"),
        (None, mx.ones(1), "actual is of type NoneType, expected array"),
        (mx.ones((1, 1)), [mx.ones(1)], "expected list"),
        ("a", "b", "actual is 'a', expected 'b'"),
        ([1] * 9, [2] * 9, "\nand 4 more"),
    ],
)
def test_not_close(actual, expected, message):
    assert message in failure(actual, expected)


def test_named_tuples_match_by_name_and_plain_ones_by_position():
    assert_close(KV(k=1, v=2), VK(k=1, v=2))
    assert_close(KV(k=1, v=2), (1, 2))


def test_large_integers_match_equal_floats():
    assert_close(mx.array(np.array([2**60, 1])), [float(2**60), 1])
    assert_close(mx.array(2.0**70), 2**70 + 1)


def test_tf32_is_named_only_where_it_could_be_the_cause(monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    exact = mx.array([1.0, -3.0, 0.0])
    assert "--mlx-tf32=off" in failure(exact + 8e-4, exact)
    assert "TF32" not in failure(exact + 0.5, exact)
    assert "TF32" not in failure((exact + 0.01).astype(mx.float16), exact.astype(mx.float16))
    monkeypatch.setenv("MLX_ENABLE_TF32", "0")
    assert "TF32" not in failure(exact + 8e-4, exact)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(hnp.arrays(np.float64, (2, 6), elements=st.floats(-8, 8) | st.just(np.inf) | st.just(np.nan)))
def test_the_count_agrees_with_numpy(pair):
    if wrong := np.sum(~np.isclose(*pair, rtol=0.5, atol=1)):
        assert f" {wrong} of 6 " in failure(*pair, rtol=0.5, atol=1)
    else:
        assert_close(*pair, rtol=0.5, atol=1)


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf"), "1e-3"])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(ValueError, match="atol must be"):
        assert_close(1, 1, atol=tolerance)


@pytest.mark.parametrize("value", [iter([1]), {1}, np.array(["a"])])
def test_what_cannot_be_compared_never_passes(value):
    with pytest.raises(TypeError, match="assert_close"):
        assert_close(value, value)
