"""self.mlx_benchmark in a unittest.TestCase, where each subTest has a benchmark of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pytest_mlx.bench.mlx_benchmark import MLXBenchmark


@contextlib.contextmanager
def attached(fixture: MLXBenchmark, test_case: Any) -> Iterator[None]:
    """Give `test_case`, unless it is None, the fixture for as long as this lasts."""
    if test_case is None:
        yield
        return
    original = test_case.subTest

    @contextlib.contextmanager
    def sub_test(*message: object, **parameters: object) -> Iterator[None]:
        outer = test_case.mlx_benchmark
        described = dict(zip(["msg"], message, strict=False)) | parameters
        with original(*message, **parameters), outer._subtest(described) as test_case.mlx_benchmark:
            try:
                yield
            finally:
                test_case.mlx_benchmark = outer

    test_case.mlx_benchmark, test_case.subTest = fixture, sub_test
    try:
        yield
    finally:
        del test_case.mlx_benchmark, test_case.subTest
