"""Benchmarks in a TestCase class, the style of MLX's and mlx-lm's own tests."""

import unittest

import mlx.core as mx
import pytest


@pytest.mark.mlx_benchmark
class TestSoftmax(unittest.TestCase):
    def test_rows_sum_to_one(self):
        for width in (256, 1024, 4096):
            for dtype in (mx.float32, mx.float16):
                with self.subTest(width=width, dtype=dtype):
                    logits = mx.random.normal((32, width), dtype)
                    shares = self.mlx_benchmark(mx.softmax, logits, axis=-1, precise=True)
                    assert mx.allclose(shares.astype(mx.float32).sum(-1), mx.array(1.0), rtol=1e-2)
