"""Skips and comparisons that need no conftest.py. docs/replacing-conftest.md has the hand-written form."""

import mlx.core as mx
import pytest

from pytest_mlx import assert_close


@pytest.mark.requires_mlx(">=0.31")
@pytest.mark.mlx_skipif(chip="M1*", virtual=True, reason="too slow on hosted runners")
def test_rms_norm():
    x = mx.random.normal((8, 512))
    expected = x / mx.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
    assert_close(mx.fast.rms_norm(x, None, 1e-5), expected)


@pytest.mark.requires_macos(">=26.2")
@pytest.mark.requires_nax
@pytest.mark.requires_device("gpu")
def test_matrix_units():
    ones = mx.ones((256, 256), mx.bfloat16)
    assert_close(ones @ ones, 256 * ones)
