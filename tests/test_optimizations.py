import re
import subprocess
import sys

import mlx.core as mx
import psutil
import pytest

from vllm_mlx import optimizations
from vllm_mlx.optimizations import HARDWARE_PROFILES, HardwareInfo


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_profiles_hold_the_top_bin_of_every_tier():
    names = {f"M{number} {tier}".strip() for number in range(1, 5) for tier in ("", "Pro", "Max", "Ultra")}
    assert names < set(HARDWARE_PROFILES)
    assert HARDWARE_PROFILES["M3 Max"] == {"bandwidth": 400, "gpu_cores": 40}
    assert HARDWARE_PROFILES["M4 Ultra"] == {"bandwidth": 800, "gpu_cores": 80}


def test_hardware_info_takes_four_positional_fields():
    info = HardwareInfo("M3 Max", 64, 400, 40)
    assert (info.chip_name, info.total_memory_gb, info.memory_bandwidth_gbs, info.gpu_cores) == (
        "M3 Max",
        64,
        400,
        40,
    )


def test_system_memory_is_real():
    assert 1 < optimizations.get_system_memory_gb() <= psutil.virtual_memory().total / 2**30 + 0.01


def test_bandwidth_has_three_small_sizes_and_one_beyond_the_caches():
    rates = optimizations.benchmark_memory_bandwidth()
    *small, large = rates
    assert small == ["1MB", "4MB", "16MB"]
    assert int(large.removesuffix("MB")) >= 64
    assert all(re.fullmatch(r"\d+\.\d GB/s", rate) for rate in rates.values())


def test_status_is_true_of_this_machine(hardware):
    held = mx.ones(2**20)
    mx.eval(held)
    status = optimizations.get_optimization_status()
    assert status["hardware"]["chip"] == hardware.chip_name
    assert status["mlx_memory"]["active_bytes"] >= held.nbytes
    features = status["mlx_lm_features"]
    assert set(features) == {"flash_attention", "metal_kernels", "kv_cache", "quantization"}
    assert features["flash_attention"] == ("built-in" if hardware.has_gpu else "not available")
    assert (features["metal_kernels"] == "built-in") == mx.metal.is_available()


def test_it_needs_neither_pytest_nor_vllm_nor_torch():
    done = python(
        "import sys; from vllm_mlx.optimizations import *; get_optimization_status(); logger.debug('')\n"
        "print(sorted({'pytest', 'vllm', 'torch'} & set(sys.modules)))"
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.usefixtures("broken_mlx")
def test_without_mlx_no_figure_is_made_up():
    done = python(
        "from vllm_mlx.optimizations import *\n"
        "print(set(get_optimization_status()['mlx_memory'].values())); benchmark_memory_bandwidth()"
    )
    assert done.stdout == "{None}\n"
    assert "RuntimeError: MLX cannot start" in done.stderr
