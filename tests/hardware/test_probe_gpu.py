"""GPUs that no test machine has, played by a stand-in for MLX's Metal build."""

import pytest

from pytest_mlx.hardware.detect import Snapshot, detect
from pytest_mlx.hardware.probes import probe_mlx
from pytest_mlx.machine import mlx_problem

METAL_BUILD = """
import contextlib, os, types

__version__, cpu, gpu = "0.32.5", "cpu", "gpu"
metal = types.SimpleNamespace(is_available=lambda: True, is_nax_available=lambda: False)
device_count = lambda device: {devices}
device_info = lambda device: dict(device_name="Apple M5")
array = sum

@contextlib.contextmanager
def stream(device):
    global current
    current = device
    yield

def eval(array):
    if current == gpu:
        {kernel}
"""
M5 = Snapshot(system="Darwin", os_version="26.2", sysctl={"machdep.cpu.brand_string": "Apple M5"})
FAILS = "raise RuntimeError('Unable to load\\n kernel')"


@pytest.fixture
def install(pytester):
    def install(kernel="pass", devices=1):
        (pytester.mkpydir("mlx") / "core.py").write_text(METAL_BUILD.format(kernel=kernel, devices=devices))
        pytester.syspathinsert()

    return install


@pytest.mark.parametrize(
    ("kernel", "backend", "error"),
    [
        ("pass", "metal", None),
        (FAILS, "cpu", "Unable to load kernel"),
        ("os.kill(os.getpid(), 9)", "cpu", "MLX crashed while loading (signal 9)"),
    ],
)
def test_a_gpu_counts_once_it_has_run_a_kernel(install, kernel, backend, error):
    install(kernel)
    hardware = detect(probe_mlx(M5))
    assert (hardware.backend, hardware.gpu_error, hardware.mlx_version) == (backend, error, "0.32.5")
    assert hardware.nax is False  # the build's answer, although the chip has the units


def test_a_broken_gpu_skips_what_would_run_on_it_and_stops_a_benchmark_run(install, project):
    install(FAILS)
    project.pytester.makepyfile("""
        import pytest
        mark = pytest.mark
        needs = [mark.requires_backend("metal"), mark.requires_backend("cpu"), mark.requires_mlx]

        @pytest.mark.parametrize("case", [pytest.param(0, marks=one) for one in needs])
        def test_it(case): assert 0
    """)
    result = project.run("-rs")
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["*needs the metal backend; *cannot run a kernel*Unable to load kernel*"])
    project.run("--mlx-bench").stderr.fnmatch_lines(["ERROR: *cannot run a kernel*--mlx-device=cpu*"])


def test_a_mac_without_a_metal_device_has_no_backend_and_is_not_told_to_upgrade(install):
    install(devices=0)
    hardware = detect(probe_mlx(M5))
    assert hardware.backend is None
    assert "sandbox" in mlx_problem(hardware)
    assert "pip" not in mlx_problem(hardware)


@pytest.mark.parametrize(
    ("brand", "macos", "nax"),
    [
        ("M5", "26.2", True),
        ("M6", "27.0", True),
        ("M5 Max", None, True),
        ("M5", "26.1.9", False),
        ("M4 Max", "26.2", False),
        ("A18 Pro", "26.2", False),
        ("M5 (Virtual)", "26.2", None),
    ],
)
def test_where_mlx_does_not_say_the_chip_and_macos_decide_nax(brand, macos, nax):
    sysctl = {"machdep.cpu.brand_string": f"Apple {brand}"}
    assert detect(Snapshot(os_version=macos, sysctl=sysctl, mlx={"backend": "metal"})).nax is nax
