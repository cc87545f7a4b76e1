"""The mlx_device fixture and --mlx-device."""

import pytest

from pytest_mlx.hardware import HardwareInfo, detect_hardware
from pytest_mlx.machine import current as machine
from pytest_mlx.selection import gate

MAC_WITHOUT_METAL = HardwareInfo("M1", 7, 68.25, None, backend="cpu", system="Darwin")


def linux(**facts):
    return HardwareInfo("Unknown", 8, None, None, system="Linux", **facts)


def passed(pytester, *flags):
    reports = pytester.inline_run(*flags).getreports("pytest_runtest_logreport")
    assert not any(report.failed for report in reports)
    return [report.head_line for report in reports if report.when == "call"]


@pytest.fixture(autouse=True)
def _mlx_stays_loaded():
    # pytester unloads what a run imported, and MLX cannot be loaded twice.
    import mlx.core  # noqa: F401


def test_each_real_device_is_the_default_in_turn_and_then_restored(pytester):
    pytester.makepyfile("""
        import mlx.core as mx
        BEFORE = mx.default_device()

        def test_sum(mlx_device, request):
            assert mx.default_device() == mlx_device
            assert mlx_device.type == getattr(mx, request.node.callspec.id)
            assert mx.ones(3).sum().item() == 3
            mx.set_default_device(mx.Device(mx.cpu, 1))

        def test_after():
            assert mx.default_device() == BEFORE
    """)
    on_gpu = ["test_sum[gpu]"] * detect_hardware().has_gpu
    assert passed(pytester, "--mlx-simulate=M3 Max") == [*on_gpu, "test_sum[cpu]", "test_after"]
    assert passed(pytester, "--mlx-device=cpu") == ["test_sum[cpu]", "test_after"]


def test_a_test_may_choose_its_devices_or_bring_its_own_fixture(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.parametrize("mlx_device", ["cpu"], indirect=True)
        def test_chosen(mlx_device): pass

        class TestOwn:
            @pytest.fixture
            def mlx_device(self): return "mine"
            def test_it(self, mlx_device): assert mlx_device == "mine"
    """)
    assert passed(pytester) == ["test_chosen[cpu]", "TestOwn.test_it"]


def test_a_mac_without_a_metal_device_skips_with_a_reason(pytester, monkeypatch):
    monkeypatch.setattr(gate, "real_machine", lambda config: MAC_WITHOUT_METAL)
    pytester.makepyfile("def test_it(mlx_device): pass")
    result = pytester.runpytest("-rs")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["SKIPPED*MLX sees no Metal device on this Mac*"])


@pytest.mark.parametrize(
    ("hardware", "flag", "device"),
    [
        (linux(backend="cuda"), "auto", "gpu"),
        (linux(backend="cuda"), "cpu", "cpu"),
        (linux(backend="cpu"), "auto", "cpu"),
        (MAC_WITHOUT_METAL, "cpu", "cpu"),
    ],
)
def test_benchmark_device(pytester, monkeypatch, hardware, flag, device):
    monkeypatch.setattr(machine, "real_machine", lambda config: hardware)
    assert machine.benchmark_device(pytester.parseconfig(f"--mlx-device={flag}")) == device


@pytest.mark.parametrize(
    ("hardware", "flag", "message"),
    [
        (linux(backend="cpu"), "gpu", r"no GPU.*pytest-mlx\[cuda\]"),
        (MAC_WITHOUT_METAL, "auto", "no Metal device"),
        (linux(mlx_error="MLX is not installed"), "cpu", r'not installed.*pip install "pytest-mlx\[cpu\]"'),
        (HardwareInfo("M4", 16, 120, None, rosetta=True), "auto", "Rosetta.*arm64 Python"),
    ],
)
def test_no_quiet_fall_back(pytester, monkeypatch, hardware, flag, message):
    monkeypatch.setattr(machine, "real_machine", lambda config: hardware)
    with pytest.raises(pytest.UsageError, match=message):
        machine.benchmark_device(pytester.parseconfig(f"--mlx-device={flag}"))


def test_asking_for_a_missing_gpu_stops_any_run(pytester, monkeypatch):
    monkeypatch.setattr(machine, "real_machine", lambda config: linux(backend="cpu"))
    assert pytester.runpytest("--mlx-device=gpu").ret == pytest.ExitCode.USAGE_ERROR
