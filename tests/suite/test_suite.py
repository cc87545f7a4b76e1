import xml.etree.ElementTree as ET

import pytest

KERNELS = {"read": 1, "write": 1, "scale": 2, "add": 3, "triad": 3}
READ = "mlx-suite::test_bandwidth[read]"


def test_the_main_job_in_an_empty_folder(project, monkeypatch):
    monkeypatch.setenv("FULL_SIZE_KERNELS", "1")
    outcome = project.record("--mlx-bench", "--junitxml=junit.xml", "--mlx-min-efficiency=0")
    assert outcome.ret == 0
    for name, arrays in KERNELS.items():
        result = outcome.results[f"test_bandwidth[{name}]"]
        assert result["bytes"] == pytest.approx(arrays * result["array_bytes"], rel=0.01)
        assert result["bandwidth_gbs"] == pytest.approx(result["bytes"] / result["seconds"] / 1e9)
    for result in outcome.results.values():
        work = result["work"]
        row_sums = result["array_bytes"] // 4096 if result["name"] == "read" else 0
        assert not result["bytes"] or work["bytes"] == result["bytes"] + row_sums
        assert not result["flops"] or work["flops"] == result["flops"]
    kinds = {result["kind"] for result in outcome.results.values()}
    assert kinds == {"bandwidth", "sweep", "dispatch", "matmul", "quantized"}
    cases = [case.get("name") for case in ET.parse(project.path / "junit.xml").iter("testcase")]
    assert cases == list(outcome.results)
    outcome.stdout.fnmatch_lines(["mlx-suite ....*", "  add * GB/s *new"])
    assert "No minimum is enforced" in outcome.document["judging"]
    start = next(index for index, line in enumerate(outcome.outlines) if " mlx ==" in line)
    assert max(len(line) for line in outcome.outlines[start:] if "junit.xml" not in line) <= 80
    assert not (project.path / ".mlx-bench").exists()


@pytest.mark.quick
def test_a_floor_fails_as_a_test_and_reruns_alone(project):
    flags = ("--mlx-bench", "--mlx-min-efficiency=50", "--mlx-peak-bandwidth=1e6")
    outcome = project.record(*flags, "-k", "read", "--mlx-device=cpu")
    outcome.assert_outcomes(passed=1, failed=1)
    outcome.stdout.fnmatch_lines(
        ["the best kernel, read, measured *expected at least 500,000 GB/s*", "*Likely causes*"]
    )
    assert outcome.results["test_bandwidth[read]"]["efficiency"] < 0.01
    again = project.run("--mlx-bench", "--mlx-device=cpu", "--mlx-min-efficiency=0.0001%", flags[2], "--lf")
    again.assert_outcomes(passed=1)
    assert again.ret == 0
    again.stdout.fnmatch_lines(["*passes the floor*"])


def test_the_ceiling_is_the_best_of_all_kernels_whichever_are_selected(project):
    project.write(
        """
        import types
        from pytest_mlx.bench import ceilings

        ceilings.bandwidth_kernel = lambda name, *_: name
        ceilings.measure_kernel = lambda name, _: types.SimpleNamespace(bandwidth_gbs=1e6 * (name == "scale"))
        """,
        "conftest.py",
    )
    project.write("""
        @pytest.mark.mlx_benchmark(bytes=64)
        def test_user(mlx_benchmark):
            mlx_benchmark(mx.sin, mx.ones(8))
    """)
    outcome = project.record("--mlx-bench", "--benchmark-max-time=0.02", "-k", "read or user")
    assert outcome.results["test_user"]["ceiling_bandwidth_gbs"] == 1e6


def test_a_rate_above_the_peak_is_a_measuring_error_and_lf_finds_it(project):
    project.write("def test_user():\n    assert False")
    outcome = project.record("--mlx-bench", "--mlx-peak-bandwidth=0.01", "-k", "read or user")
    outcome.stdout.fnmatch_lines(["measuring error: read measured*", f"FAILED {READ}*".replace("[", "[[]")])
    assert outcome.results["test_bandwidth[read]"]["outcome"] == "failed"
    again = project.record("--mlx-bench", "--lf")
    assert list(again.results) == ["test_bandwidth[read]"]
    assert again.parseoutcomes()["failed"] == 1


def test_the_projects_options_and_fixtures_do_not_reach_it(project):
    project.pytester.makeini(
        "[pytest]\npython_functions = check_*\npython_files = check_*\nusefixtures = broken"
    )
    project.pytester.makeconftest("""
        import pytest

        @pytest.fixture(autouse=True, params=[1, 2])
        def broken():
            raise RuntimeError
    """)
    outcome = project.record("--mlx-bench", "--strict-markers", "-W", "error", "-k", "test_dispatch")
    assert [result["id"] for result in outcome.document["results"]] == ["mlx-suite::test_dispatch[latency]"]
    assert outcome.ret == 0


@pytest.mark.parametrize(
    ("arguments", "suite", "user"),
    [
        ([], None, 1),
        (["--mlx-suite=off"], 0, 1),
        (["--mlx-suite=only"], None, 0),
        ([READ], 1, 0),
        ([f"../{READ}", "test_it.py"], 1, 1),
        (["mlx-suite::test_bandwidth"], 5, 0),
        (["-k", "triad"], 1, 0),
        (["--deselect=mlx-suite"], 0, 1),
    ],
)
def test_selecting(project, arguments, suite, user):
    project.write("def test_user(mlx_benchmark):\n    pass")
    ids = [line for line in project.run("--mlx-bench", "--co", "-q", *arguments).outlines if "::" in line]
    built_in = sum(one.startswith("mlx-suite::") for one in ids)
    assert built_in >= 16 if suite is None else built_in == suite
    assert len(ids) - built_in == user


def test_without_a_compiler_only_the_triad_is_skipped(project, monkeypatch):
    # Older releases do not look for a compiler.
    pytest.importorskip("mlx.core", minversion="0.32")
    monkeypatch.setenv("PATH", str(project.path))
    outcome = project.run("--mlx-bench", "--mlx-device=cpu", "-k", "triad or read", "-rs")
    assert {key: outcome.parseoutcomes()[key] for key in ("passed", "skipped")} == {"passed": 1, "skipped": 1}
    outcome.stdout.fnmatch_lines(["SKIPPED*needs a C++ compiler*"])


def test_a_floor_without_a_peak_is_refused(project, hardware):
    if hardware.apple_silicon:
        pytest.skip("this chip may have a profile")
    outcome = project.run("--mlx-bench", "--mlx-device=cpu", "--mlx-min-efficiency=50")
    outcome.stderr.fnmatch_lines(["*needs a peak*--mlx-peak-bandwidth*"])


def test_a_simulated_run_is_neither_judged_nor_saved(project):
    outcome = project.record(
        "--mlx-bench", READ, "--mlx-simulate=M3 Max", "--mlx-min-efficiency=99", "--mlx-save"
    )
    [result] = outcome.results.values()
    assert (outcome.ret, result["efficiency"], result["verdict"]) == (0, None, None)
    assert not (project.path / ".mlx-bench").exists()
    outcome.stdout.fnmatch_lines(["not saved*"])
