"""Rates in the user's own units, and what a long call costs."""

import pytest

from tests.projects import QUICK

GENERATION = """
    @pytest.mark.mlx_benchmark(items=(4, "images"), rates={"decode": lambda steps: steps[-1]})
    def test_generate(mlx_benchmark):
        calls = []
        def generate(x):
            calls.append(None)
            for _ in range(10):
                time.sleep(0.03)
                (x * x).sum().item()
                yield 50
        mlx_benchmark(generate, mx.ones(8))
        assert len(calls) <= 12
"""


def test_a_rate_comes_from_the_same_few_calls_and_has_its_own_verdict(project):
    project.write(GENERATION)
    outcome = project.bench("--mlx-save", "-v")
    outcome.assert_outcomes(passed=1, warnings=0)
    call, rate = outcome.results["test_generate"], outcome.results["test_generate::decode"]
    assert (call["items_per_second"], call["unit"]) == (pytest.approx(4 / call["seconds"], 1e-4), "images")
    assert (rate["items_per_second"], rate["rate_of"], rate["rounds"]) == (50, call["id"], call["rounds"])
    outcome.stdout.fnmatch_lines(
        ["*first call * s, counting * s, memory * s, timing * s*", "* images/s*", "*50.0*/s*"]
    )

    counted = project.bench("--mlx-count-only", f"--mlx-device={call['device']}")
    assert list(counted.results) == ["test_generate"]
    assert counted.results["test_generate"]["work_verdict"] == "same"


def test_a_rate_that_is_no_rate_fails_with_its_name(project):
    project.write("""
        @pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), None, "5", True])
        def test_rate(mlx_benchmark, value):
            mlx_benchmark.configure(rates={"decode": lambda output: value})
            mlx_benchmark(mx.ones, 8)
    """)
    outcome = project.run(*QUICK)
    outcome.assert_outcomes(failed=7)
    assert outcome.stdout.str().count("mlx_benchmark: rates: 'decode' must give a number above 0") >= 7


def test_benchmarked_lines_count_for_coverage(project):
    project.write("def double(x):\n    y = x * 2\n    return y\n", "lib.py")
    project.write("import lib\ndef test_double(mlx_benchmark):\n    mlx_benchmark(lib.double, mx.ones(8))\n")
    assert project.run(*QUICK, "-p", "pytest_cov.plugin", "--cov=lib", "--cov-fail-under=100").ret == 0
