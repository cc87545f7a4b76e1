"""Mistakes that would otherwise pass without a word."""

import os
import shlex

from pytest_mlx.report.wording import accept_command
from pytest_mlx.results.records import Acceptance
from tests.projects import QUICK

MARKED = """
    @pytest.mark.mlx_benchmark(max_memory=1)
    def test_gates_nothing():
        pass

    @pytest.mark.mlx_benchmark(tokens=1)
    def test_asks_later(request):
        request.getfixturevalue("mlx_benchmark")(mx.ones, 1)

    @pytest.mark.mlx_benchmark(tokens=1)
    class TestMixed:
        def test_plain(self):
            pass

        def test_timed(self, mlx_benchmark):
            mlx_benchmark(mx.ones, 1)

    def test_only_the_fixture(mlx_benchmark):
        mlx_benchmark(mx.ones, 1)

    def test_neither():
        pass
"""

GROWING = """
    import itertools, types

    def step(cache):
        # In operations too: on a GPU, a few more bytes cost next to nothing.
        cache.length += 1
        return [mx.sin(key).sum() for key in cache.keys[: cache.length]]

    def new_cache():
        return (types.SimpleNamespace(keys=mx.ones((2**14, 64)), length=0),)

    def test_grows(mlx_benchmark):
        mlx_benchmark(step, *new_cache())

    def test_is_reset(mlx_benchmark):
        mlx_benchmark.configure(setup=new_cache)
        mlx_benchmark(step)

    def test_only_varies(mlx_benchmark):
        sizes = itertools.cycle([2**10, 2**14, 2**16])
        mlx_benchmark(lambda: mx.sin(mx.ones(next(sizes))))
"""


def test_the_marker_selects_the_fixtures_tests_and_warns_where_it_gates_nothing(project):
    project.write(MARKED)
    outcome = project.run("-m", "mlx_benchmark")
    outcome.assert_outcomes(passed=5, deselected=1, warnings=1)
    outcome.stdout.fnmatch_lines(["*::test_gates_nothing", "*marker does nothing without the fixture*"])


def test_growing_work_and_options_that_have_no_effect_are_named(project):
    project.write(GROWING)
    outcome = project.bench("--benchmark-warmup=on", "--benchmark-cprofile=tottime")
    outcome.assert_outcomes(passed=3, warnings=1)
    outcome.stdout.fnmatch_lines(["*::test_grows", "*the work grows with each call*`setup`*"])
    outcome.stdout.fnmatch_lines(["warning: --benchmark-warmup*", "warning: --benchmark-cprofile*"])


def test_forked_is_refused_with_its_cause(project):
    project.pytester.makeconftest(
        "def pytest_addoption(parser): parser.addoption('--forked', action='count')"
    )
    outcome = project.run(*QUICK, "--forked")
    outcome.stderr.fnmatch_lines(["*--forked runs each test in a process whose results are lost*"])


def test_the_suggested_command_can_be_typed_and_accepts_that_benchmark():
    for name in ("a\x1b[31m", "two\nlines", "größe 'x'", "nul\0" + os.linesep):
        command = accept_command(f"test_it.py::test[{name}]")
        acceptance = Acceptance("name", (shlex.split(command)[2],), "why")
        assert command.isprintable()
        assert acceptance.covers(f"test_it.py::test[{name}]")
        assert not acceptance.covers("test_it.py::test[a]")
