"""Bad input stops a run before it measures anything."""

import pytest

from tests.projects import QUICK

BENCHMARK = "def test_it(mlx_benchmark):\n    open('ran', 'w').close()\n    mlx_benchmark(mx.ones, 1)\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p xdist.plugin -n 2", "*would time nothing*xdist*"),
        ("--benchmark-disable", "*would time nothing*--benchmark-disable*"),
        ("--benchmark-skip", "*would time nothing*--benchmark-skip*"),
        ("-k nothing_has_this_name", "*would time nothing*"),
        ("--mlx-suite=maybe", "*--mlx-suite: 'maybe' is not one of on, off, only"),
        ("--mlx-tolerance=0.05", "*--mlx-tolerance: 0.05 is ambiguous*"),
        ("--mlx-min-efficiency=150", "*more than 100%"),
        ("--mlx-peak-bandwidth=0", "*--mlx-peak-bandwidth: must be more than 0"),
        ("--mlx-suite=off --mlx-min-efficiency=50", "*judges the built-in suite, which is off"),
        ("--mlx-fail-on=new,slow", "*'slow' is not one of*"),
        ("-o mlx_tolerance=lots", "*mlx_tolerance: 'lots' is not a percentage*"),
        ("--mlx-json=test_it.py/out.json", "*--mlx-json: cannot write*not a folder"),
        ("--mlx-json=.", "*--mlx-json: cannot write*it is a folder*"),
        ("--mlx-json=a --mlx-html=a", "*need a file each"),
        ("--mlx-history=test_it.py", "*--mlx-history:*is not a folder"),
        ("mlx-suite::test_bandwidth[copy]", "*not found*it has test_bandwidth[[]read]*"),
    ],
)
def test_usage_errors(project, flags, message):
    project.write(BENCHMARK)
    outcome = project.run("--mlx-bench", *flags.split())
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines([message])
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize("argument", ["--mlx-save", "mlx-suite::test_bandwidth[add]"])
def test_what_needs_mlx_bench_says_so(project, argument):
    outcome = project.run(argument)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines(["*--mlx-bench*"])


def test_a_run_whose_benchmarks_all_skip_does_not_pass(project):
    project.write("@pytest.mark.skip\n" + BENCHMARK)
    outcome = project.run(*QUICK)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stdout.fnmatch_lines(["ERROR: --mlx-bench timed nothing*"])


def test_without_pytest_benchmark_only_mlx_bench_is_refused(project, monkeypatch):
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_mlx.plugin")
    project.write("def test_it(hardware):\n    assert hardware.total_memory_gb")
    project.record().assert_outcomes(passed=1)
    project.run("--mlx-bench").stderr.fnmatch_lines(["*pytest-benchmark is not loaded*"])


@pytest.mark.usefixtures("broken_mlx")
def test_without_mlx_one_line_says_what_to_install(project):
    project.pytester.makepyfile("def test_it(hardware):\n    assert hardware.backend is None")
    project.run().assert_outcomes(passed=1)
    outcome = project.run("--mlx-bench")
    [line] = filter(None, outcome.errlines)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert "MLX cannot start: libmlx.so" in line
    assert "pip install" in line


def test_a_path_after_a_space_is_refused_only_if_it_moves_the_rootdir(project, tmp_path):
    project.pytester.makeini("[pytest]")
    project.write("def test_it():\n    pass")
    (project.path / "inside").mkdir()
    project.run("--mlx-history", "inside").assert_outcomes(passed=1)
    (tmp_path / "pytest.ini").touch()
    outcome = project.run("--mlx-history", str(tmp_path))
    outcome.stderr.fnmatch_lines([f"*moved its rootdir*Write --mlx-history={tmp_path}"])


def test_ini_options_work_and_their_paths_start_at_the_ini_file(project, monkeypatch):
    project.pytester.makeini("[pytest]\nmlx_bench = true\nmlx_suite = OFF \nmlx_json = new/folder/out.json")
    project.write(BENCHMARK, "inner/test_it.py")
    monkeypatch.chdir(project.path / "inner")
    project.run("--benchmark-max-time=0.01").assert_outcomes(passed=1)
    assert "inner/test_it.py::test_it" in (project.path / "new/folder/out.json").read_text()


def test_other_ranks_write_nothing(project, monkeypatch):
    monkeypatch.setenv("MLX_RANK", "1")
    project.write(BENCHMARK)
    project.run(*QUICK, "--mlx-save", "--mlx-json=out.json").assert_outcomes(passed=1)
    assert not [*project.path.glob("out.json"), *project.path.glob(".mlx-bench")]


def test_unused_it_imports_nothing_heavy_and_writes_nothing(project):
    project.pytester.makepyfile("""
        import sys

        def test_it():
            assert not {"mlx", "numpy", "scipy", "torch", "vllm", "vllm_mlx", "psutil"} & set(sys.modules)
    """)
    project.run("-p", "no:cacheprovider").assert_outcomes(passed=1)
    assert not list(project.path.glob(".mlx*"))
