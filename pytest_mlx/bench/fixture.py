"""The mlx_benchmark fixture and its marker. This module loads in every run: keep it light."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_mlx.compat import add_fixtures

if TYPE_CHECKING:
    from pytest_mlx.bench.mlx_benchmark import MLXBenchmark

_NAME = "mlx_benchmark"


@pytest.fixture
def mlx_benchmark(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[MLXBenchmark]:
    """Times a function of MLX code, lazy work included, under --mlx-bench; otherwise runs it once."""
    yield from _provide(request, benchmark)


class _WithoutPytestBenchmark:
    @pytest.fixture
    def mlx_benchmark(self, request: pytest.FixtureRequest) -> Iterator[MLXBenchmark]:
        """Runs a function of MLX code once. Timing it needs pytest-benchmark, which is not loaded."""
        yield from _provide(request, types.SimpleNamespace(extra_info={}))


def _provide(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[MLXBenchmark]:
    from pytest_mlx.bench.start import benchmarking
    from pytest_mlx.machine.current import stopping_on_usage_error

    with stopping_on_usage_error(request.session):
        session = benchmarking(request.config)
    from pytest_mlx.bench.case import Case
    from pytest_mlx.bench.mlx_benchmark import MLXBenchmark
    from pytest_mlx.compat import pytest_benchmark
    from pytest_mlx.measure.device import settings_kept
    from pytest_mlx.selection.isolation import begin_benchmark

    item = request.node
    if session.measuring and item.get_closest_marker("forked") and hasattr(item.config.option, "forked"):
        pytest.fail("mlx_benchmark: a forked test's results end with its process: remove `forked`", False)
    if session.measuring:
        begin_benchmark(item)
    fixture = MLXBenchmark(Case.of(item), benchmark, session)
    with settings_kept(), pytest.MonkeyPatch.context() as patch:
        if _is_unittest(item):
            _attach(fixture, request.instance, patch)
        yield fixture
    # A TestCase's marker gives the fixture to every method, whether it has a benchmark or not.
    if fixture._parts or (_is_unittest(item) and not _has_own_marker(item)):
        pytest_benchmark.mark_used(benchmark)
    fixture._warn_of_unapplied_options()


def _attach(fixture: MLXBenchmark, test_case: Any, patch: pytest.MonkeyPatch) -> None:
    """Give a TestCase `self.mlx_benchmark`, and each subTest a benchmark of its own."""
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

    patch.setattr(test_case, _NAME, fixture, raising=False)
    patch.setattr(test_case, "subTest", sub_test)


@pytest.fixture
def _mlx_benchmark_is_used(request: pytest.FixtureRequest) -> Iterator[None]:
    yield
    if _NAME not in request.fixturenames:  # which by now holds those that the test asked for while it ran
        message = "the mlx_benchmark marker does nothing without the fixture: call mlx_benchmark(fn, *args)"
        request.node.warn(pytest.PytestWarning(message))


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config.option, "benchmark_only"):
        config.pluginmanager.register(_WithoutPytestBenchmark())


# First, since other plugins select tests by their fixtures and markers.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    selecting = _NAME in config.getoption("markexpr", "")
    for item in items:
        if not item.get_closest_marker(_NAME):
            if selecting and _uses_fixture(item):
                item.add_marker(_NAME)
        elif _is_unittest(item):
            add_fixtures(item, *["benchmark"] * hasattr(config.option, "benchmark_only"), _NAME)
        elif _has_own_marker(item) and not _uses_fixture(item):  # a marked class may also hold plain tests
            add_fixtures(item, "_mlx_benchmark_is_used")
    return (yield)


def _uses_fixture(item: pytest.Item) -> bool:
    return _NAME in getattr(item, "fixturenames", ())


def _has_own_marker(item: pytest.Item) -> bool:
    return any(marker.name == _NAME for marker in item.own_markers)


def _is_unittest(item: pytest.Item) -> bool:
    unittest, cls = sys.modules.get("unittest"), getattr(item, "cls", None)
    return bool(unittest and cls and issubclass(cls, unittest.TestCase))
