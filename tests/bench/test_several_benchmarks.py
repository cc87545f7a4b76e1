"""named(), and unittest's classes and subtests."""

import json

import pytest

NAMED = """
    A = mx.ones(2**16)

    @pytest.mark.parametrize("dtype", [mx.float16])
    @pytest.mark.mlx_benchmark(workload={"from": "marker"}, tolerance=100000)
    def test_model(mlx_benchmark, dtype):
        prefill, decode = mlx_benchmark.named("prefill"), mlx_benchmark.named("decode")
        prefill.configure(tokens=64)
        decode.configure(warmup=0.1, max_memory=int(os.environ.get("LIMIT", 10**9)))
        assert prefill(mx.ones, 2, dtype).tolist() == [1, 1]
        decode(lambda: A + A)
        assert mlx_benchmark.named("prefill").result.tokens == 64
"""

UNITTEST = """
    import unittest

    @pytest.mark.mlx_benchmark(tokens=1)
    class TestOps(unittest.TestCase):
        def setUp(self):
            self.mlx_benchmark.configure(tokens=2)

        def test_one(self):
            self.assertEqual(self.mlx_benchmark(mx.ones, 1).item(), 1)

        def test_plain(self):
            pass

        def test_nested(self):
            for dtype in (mx.float16, mx.int8):
                with self.subTest(dtype=dtype), self.subTest("tall", shape=(4, 2)):
                    self.mlx_benchmark(mx.ones, (4, 2), dtype)

        def test_alike(self):
            for op in (lambda: mx.ones(1), lambda: mx.zeros(1)):
                with self.subTest(op=op):
                    self.mlx_benchmark(op)

        def test_one_fails(self):
            for size in (1, 2):
                with self.subTest(size=size):
                    self.assertEqual(self.mlx_benchmark(mx.ones, size).size, 1)

    class TestOneMethod(unittest.IsolatedAsyncioTestCase):
        @pytest.mark.mlx_benchmark(max_memory=1000)
        async def test_too_big(self):
            async def work():
                return mx.ones(2**16) + 1
            self.mlx_benchmark(work)

        def test_unmarked(self):
            self.assertFalse(hasattr(self, "mlx_benchmark"))
"""


def test_each_name_has_its_own_options_result_history_and_gate(project, monkeypatch):
    project.write(NAMED)
    first = project.bench("--mlx-save", "--benchmark-json=theirs.json")
    first.assert_outcomes(passed=1, warnings=0)
    assert list(first.results) == ["test_model[dtype0]::prefill", "test_model[dtype0]::decode"]
    prefill, decode = first.results.values()
    assert (prefill["tokens"], decode["tokens"]) == (64, None)
    assert prefill["workload"]["workload from"] == decode["workload"]["workload from"]
    assert (decode["test"], decode["parameters"]) == ("test_it.py::test_model::decode", {"dtype": "float16"})
    assert decode["warmup_seconds"] >= 0.1
    theirs = json.loads((project.path / "theirs.json").read_text())["benchmarks"]
    assert {one["fullname"] for one in theirs} == {prefill["id"], decode["id"]}

    monkeypatch.setenv("LIMIT", "1000")
    second = project.bench()
    second.stdout.fnmatch_lines(["decode: peak memory is *over max_memory*"])
    assert [one["outcome"] for one in second.results.values()] == ["passed", "failed"]
    assert all(one["change"] for one in second.results.values())
    assert second.document["vanished"] == []

    monkeypatch.delenv("LIMIT")
    project.write(NAMED.replace('"decode"', '"generate"'))
    assert project.bench().document["vanished"] == [decode["id"]]


def test_options_that_reach_no_benchmark_get_a_warning(project):
    project.write("""
        def test_lost(mlx_benchmark):
            mlx_benchmark.configure(max_memory=1)
            mlx_benchmark.named("decode")(mx.ones, 2**16)

        def test_applied(mlx_benchmark):
            mlx_benchmark.configure(tokens=1)
            mlx_benchmark.named("decode")(mx.ones, 2**16)
            mlx_benchmark(mx.ones, 2**16)
    """)
    outcome = project.run()
    outcome.assert_outcomes(passed=2, warnings=1)
    outcome.stdout.fnmatch_lines(["*::test_lost", "*configure(max_memory) had no effect*"])


def test_a_test_case_has_the_fixture_and_each_subtest_a_result(project):
    project.write(UNITTEST)
    outcome = project.bench("-W", "error")
    # Before pytest 9, a failing subtest ends its test, which then leaves no result.
    survivor = {"TestOps::test_one_fails::size=1"} if pytest.version_tuple >= (9,) else set()
    assert outcome.results.pop("TestOps::test_one_fails::size=2")["failure"].startswith("AssertionError")
    if not survivor:
        del outcome.results["TestOps::test_one_fails"]
    assert set(outcome.results) == survivor | {
        "TestOps::test_one",
        "TestOps::test_nested::dtype=float16::tall,shape=4x2",
        "TestOps::test_nested::dtype=int8::tall,shape=4x2",
        "TestOps::test_alike::op=<lambda>",
        "TestOps::test_alike::op=<lambda>#2",
        "TestOneMethod::test_too_big",
    }
    assert outcome.results.pop("TestOneMethod::test_too_big")["outcome"] == "failed"
    assert {(one["tokens"], one["outcome"]) for one in outcome.results.values()} == {(2, "passed")}
    assert (outcome.parseoutcomes()["failed"], outcome.parseoutcomes().get("errors")) == (2, None)


def test_an_ordinary_run_of_a_test_case_needs_no_pytest_benchmark(project, monkeypatch):
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_mlx.plugin")
    project.write(UNITTEST)
    outcome = project.run("-W", "error", "-k", "not one_fails")
    assert (outcome.parseoutcomes()["passed"], outcome.parseoutcomes()["failed"]) == (5, 1)
    outcome.stdout.fnmatch_lines(["peak memory is *over max_memory*"])
