"""Probing the machine that runs the tests."""

import json
import platform
import subprocess
import sys

import mlx.core as mx
import psutil
import pytest

from pytest_mlx.hardware import available_memory_bytes, detect_hardware, probes
from pytest_mlx.hardware.detect import Snapshot, detect
from pytest_mlx.hardware.probes import probe, probe_host


def test_detection_agrees_with_mlx_and_the_system():
    hardware = detect_hardware()
    assert (hardware.mlx_version, hardware.has_gpu) == (mx.__version__, mx.device_count(mx.gpu) > 0)
    assert 0 < available_memory_bytes() <= hardware.total_memory_gb * 2**30 <= psutil.virtual_memory().total
    assert hardware.apple_silicon == ((platform.system(), platform.machine()) == ("Darwin", "arm64"))


def test_a_process_probes_once():
    assert probe() is probe()


def test_no_path_is_needed_and_mlx_stays_out_of_the_process(monkeypatch):
    monkeypatch.setenv("PATH", "")
    script = (
        "import json, sys; from pytest_mlx.hardware import detect_hardware; found = detect_hardware();"
        "print(json.dumps([found.chip_name, found.backend, found.gpu_cores, 'mlx.core' in sys.modules]))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    here = detect_hardware()
    assert json.loads(output) == [here.chip_name, here.backend, here.gpu_cores, False]


def test_another_system_is_unknown(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "FreeBSD")
    hardware = detect(probe_host.__wrapped__())
    assert (hardware.chip_name, hardware.system, hardware.virtual) == ("Unknown", "FreeBSD", None)
    assert hardware.total_memory_gb == psutil.virtual_memory().total / 2**30


@pytest.mark.parametrize(
    ("source", "timeout_seconds", "error"),
    [
        ("raise ModuleNotFoundError(name='mlx')", 60, "MLX is not installed"),
        ("raise ImportError('libmlx.so:\\n not found')", 60, "MLX cannot start: libmlx.so: not found"),
        ("import os; os.kill(os.getpid(), 9)", 60, "MLX crashed while loading (signal 9)"),
        ("import sys; sys.exit('no device')", 60, "MLX crashed while loading (exit status 1): no device"),
        ("import time; time.sleep(60)", 0.3, "MLX did not start within 0.3 s"),
    ],
)
def test_a_broken_mlx_is_reported_and_the_rest_is_kept(source, timeout_seconds, error, tmp_path, monkeypatch):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx" / "__init__.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    base = Snapshot(system="Darwin", sysctl={"machdep.cpu.brand_string": "Apple M2"})
    monkeypatch.setattr(probes, "MLX_TIMEOUT_SECONDS", timeout_seconds)
    hardware = detect(probes.probe_mlx(base))
    assert (hardware.chip_name, hardware.backend, hardware.mlx_error) == ("M2", None, error)
