"""--mlx-simulate, --mlx-expect, the header, JUnit properties and the other vllm-mlx."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

MACHINES = Path(__file__).parents[1] / "data" / "machines"
SHOW = """
    def test_show(hardware, hardware_profile):
        print("\\nseen", hardware.chip_name, hardware.total_memory_gb, hardware.simulated, hardware_profile)
"""
MARKED = "import pytest\n@pytest.mark.requires_chip('M99')\ndef test_it(): pass"


@pytest.mark.parametrize(
    ("machine", "header", "seen"),
    [
        ("m2 pro", "M2 Pro, 200 GB/s, metal", "M2 Pro None True {'bandwidth': 200, 'gpu_cores': 19}"),
        ("M3 Max", "M3 Max, 300 to 400 GB/s (bin uncertain), metal", "M3 Max None True {'bandwidth': 400, *"),
        ("m1 16gb", "M1, 7 GPU cores, 16 GiB, 68.25 GB/s, metal", "M1 16.0 True {*'gpu_cores': 7}"),
        ("CUDA", "NVIDIA GPU, cuda", "Unknown None True None"),
        ("cpu", "Linux CPU, cpu", "Unknown None True None"),
        ("M9 Max", "M9 Max, metal", "M9 Max None True None"),
        (
            MACHINES / "m4-max-32-cores.json",
            "M4 Max, 32 GPU cores, 36 GiB, 410 GB/s",
            "M4 Max 36.0 True {'bandwidth': 410, 'gpu_cores': 32}",
        ),
    ],
)
def test_simulation_reaches_the_header_and_the_fixtures(pytester, machine, header, seen):
    pytester.makepyfile(SHOW)
    result = pytester.runpytest(f"--mlx-simulate={machine}", "-s")
    result.stdout.fnmatch_lines([f"mlx: simulated {header}", f"seen {seen}"])


@pytest.mark.parametrize(
    ("machine", "passed"),
    [
        ("M3 Max", ["30_cores"]),
        ("M3 Max 30-core", ["30_cores", "36_gb"]),
        ("M3 Max 96GB", ["30_cores", "36_gb", "64_gb"]),
        ("M3 Max 64GB", ["30_cores", "40_cores", "36_gb", "64_gb", "400_gbs"]),
    ],
)
def test_markers_see_the_configuration_that_was_named(pytester, machine, passed):
    pytester.makepyfile("""
        from pytest import mark

        @mark.requires_gpu_cores(30)
        def test_30_cores(): pass
        @mark.requires_gpu_cores(40)
        def test_40_cores(): pass
        @mark.requires_memory(36)
        def test_36_gb(): pass
        @mark.requires_memory(64)
        def test_64_gb(): pass
        @mark.requires_bandwidth(400)
        def test_400_gbs(): pass
    """)
    reports, _, failures = pytester.inline_run(f"--mlx-simulate={machine}").listoutcomes()
    assert ([report.nodeid.partition("::test_")[2] for report in reports], failures) == (passed, [])


def test_a_quiet_run_simulated_by_the_environment_still_says_so(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_MLX_SIMULATE", "M1")
    pytester.makepyfile(SHOW)
    pytester.runpytest("-q").stdout.fnmatch_lines(["mlx: simulated M1, *"])


def test_the_header_needs_a_flag(pytester):
    pytester.makepyfile(MARKED)
    pytester.runpytest().stdout.no_fnmatch_line("mlx: *")
    pytester.runpytest("--mlx-device=cpu").stdout.fnmatch_lines(["mlx: *GiB*, MLX 0.*"])


def test_a_project_adds_a_chip_with_a_new_tier(pytester):
    pytester.makeini("[pytest]\nmlx_chips =\n  M7 Extreme: bandwidth=2000 gpu_cores=160")
    pytester.makepyfile(f"import pytest\npytestmark = pytest.mark.requires_chip('* Extreme')\nif True:{SHOW}")
    result = pytester.runpytest("--mlx-simulate=M7 Extreme", "-s")
    result.stdout.fnmatch_lines(["seen M7 Extreme None True {'bandwidth': 2000, 'gpu_cores': 160}"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mlx-simulate=M3 Maxx"], '--mlx-simulate: *did you mean "M3 Max"?*'),
        (["--mlx-simulate=>=M3"], "--mlx-simulate: *takes one chip*"),
        (["--mlx-simulate=M1 32GB"], "--mlx-simulate: no Mac is sold as *M1 8-core 16GB"),
        (["--mlx-simulate=gone.json"], "--mlx-simulate: *gone.json: cannot be read*"),
        (["--mlx-expect=M99"], "--mlx-expect: needs M99; this is *GiB*"),
        (["--mlx-expect=M3 Maxx"], '--mlx-expect: *did you mean "M3 Max"?'),
        (
            ["--mlx-expect=>=M2", "--mlx-simulate=M1", "-n2"],
            "--mlx-expect: needs >=M2; this is simulated M1*",
        ),
        (["--mlx-simulate=M1", "-o", "mlx_chips=M1: fast"], "mlx_chips: 'M1: fast': a line looks like*"),
    ],
)
def test_the_run_stops_before_collecting(pytester, flags, message):
    pytester.makepyfile("open('collected', 'w').close()")
    result = pytester.runpytest_subprocess(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])
    assert not (pytester.path / "collected").exists()


def test_an_expected_runner_goes_on(pytester):
    pytester.makepyfile(SHOW)
    pytester.runpytest("--mlx-expect=>=M2,<M4", "--mlx-simulate=M3").assert_outcomes(passed=1)


def junit_properties(pytester, *flags):
    pytester.runpytest_subprocess("--junitxml=junit.xml", *flags)
    found = ElementTree.parse(pytester.path / "junit.xml").findall("testsuite/properties/property")
    return [(one.get("name"), one.get("value")) for one in found]


@pytest.mark.parametrize("flags", [(), ("-n2",)])
def test_junit_has_the_hardware_once_a_marker_or_flag_is_used(pytester, flags, hardware):
    pytester.makepyfile("def test_it(): pass")
    assert junit_properties(pytester, *flags) == []
    simulated = dict(junit_properties(pytester, f"--mlx-simulate={MACHINES / 'github-m1-vm.json'}", *flags))
    wanted = {
        "mlx_chip_name": "M1",
        "mlx_total_memory_gb": "7",
        "mlx_virtual": "true",
        "mlx_simulated": "true",
    }
    assert wanted.items() <= simulated.items()
    assert "mlx_gpu_cores" not in simulated
    pytester.makepyfile(MARKED)
    assert junit_properties(pytester, *flags).count(("mlx_chip_name", hardware.chip_name)) == 1


def test_the_other_vllm_mlx_gives_one_error_and_only_when_we_are_used(pytester):
    pytester.mkdir("vllm_mlx-0.2.0.dist-info").joinpath("METADATA").write_text(
        "Name: vllm-mlx\nVersion: 0.2.0\n"
    )
    pytester.mkpydir("vllm_mlx")
    pytester.makepyfile("""
        import pytest
        def test_plain(): pass
        @pytest.mark.parametrize("case", range(3))
        class TestOurs:
            @pytest.mark.requires_chip
            def test_marker(self, case): pass
            def test_profile(self, hardware_profile, case): pass
            def test_device(self, mlx_device, case): pass
    """)
    message = "*cannot share an environment with vllm-mlx 0.2.0*"
    pytester.runpytest_subprocess("-k", "plain", "--junitxml=junit.xml").assert_outcomes(passed=1)
    for use in ("test_marker", "test_profile", "test_device"):
        result = pytester.runpytest_subprocess("-k", use)
        result.assert_outcomes(errors=1)
        result.stdout.fnmatch_lines([message])
    pytester.runpytest_subprocess("--mlx-simulate=M1").stderr.fnmatch_lines([f"ERROR: {message}"])
    command = pytester.run(sys.executable, "-m", "pytest_mlx", "hardware")
    command.stderr.fnmatch_lines([f"pytest-mlx: error: {message}"])
