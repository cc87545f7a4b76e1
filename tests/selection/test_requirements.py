from dataclasses import replace

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import builtin_chips
from pytest_mlx.selection.requirements import shortfall

mark = pytest.mark
MAX = HardwareInfo("M3 Max", 36, 300, 30, backend="metal", virtual=False)
GUEST = HardwareInfo(
    "M3 Max", 7, 400, None, backend="metal", virtual=True, min_bandwidth_gbs=300, min_gpu_cores=30
)
CUDA = HardwareInfo("Unknown", 15.999, 3352, None, device_name="NVIDIA H100", backend="cuda")
M5 = replace(MAX, chip_name="M5", os_version="26.10", mlx_version="0.33.0.dev1+abc", nax=True)
BLANK = HardwareInfo("M9", None, None, None)


@pytest.mark.parametrize(
    ("marker", "hardware", "message"),
    [
        (mark.requires_chip, GUEST, None),
        (mark.requires_chip("M3 Max"), GUEST, None),
        (mark.requires_chip(), CUDA, "needs Apple Silicon; this is NVIDIA H100, not an Apple Silicon Mac"),
        (
            mark.requires_chip("m4*", "m5", reason="bf16"),
            GUEST,
            "needs M4* or M5; this is M3 Max (virtual): bf16",
        ),
        (mark.requires_memory(gb=36), MAX, None),
        (mark.requires_memory(36.5), MAX, "needs 36.5 GiB of memory; this is M3 Max, with 36"),
        (mark.requires_memory(16), CUDA, "needs 16 GiB of memory; this is NVIDIA H100, with 15.99"),
        (mark.requires_memory(1), BLANK, "needs 1 GiB of memory; this is M9, where that is unknown"),
        (mark.requires_gpu_cores(n=30), GUEST, None),
        (mark.requires_gpu_cores(31), MAX, "needs 31 GPU cores; this is M3 Max, with 30"),
        (
            mark.requires_gpu_cores(40),
            GUEST,
            "needs 40 GPU cores; this is M3 Max (virtual), with 30 in its lowest bin",
        ),
        (mark.requires_bandwidth(gbs=3000), CUDA, None),
        (
            mark.requires_bandwidth(400),
            GUEST,
            "needs 400 GB/s; this is M3 Max (virtual), with 300 in its lowest bin",
        ),
        (mark.requires_backend("gpu"), CUDA, None),
        (mark.requires_backend("CUDA", " Metal"), MAX, None),
        (mark.requires_backend("cpu", "cuda"), MAX, "needs the cpu or cuda backend; this is metal"),
        (mark.requires_backend("gpu"), replace(MAX, backend="cpu"), "needs the gpu backend; this is cpu"),
        (mark.requires_backend("cpu"), replace(BLANK, mlx_error="no MLX"), "needs the cpu backend; no MLX"),
        (mark.requires_bare_metal, MAX, None),
        (mark.requires_bare_metal, GUEST, "needs bare metal; this is M3 Max (virtual)"),
        (mark.requires_bare_metal, CUDA, "needs bare metal; this is NVIDIA H100, which may be virtual"),
        (mark.requires_macos, MAX, None),
        (mark.requires_macos(" >= 26.2, <27"), M5, None),
        (mark.requires_macos("==15.*"), M5, "needs macOS ==15.*; this is macOS 26.10"),
        (mark.requires_macos(">=14"), MAX, "needs macOS >=14; this is macOS of an unknown version"),
        (
            mark.requires_macos(">=6"),
            replace(CUDA, system="Linux", os_version="6.1"),
            "needs macOS >=6; this is Linux",
        ),
        (mark.requires_mlx, MAX, None),
        (mark.requires_mlx(spec=">=0.33"), M5, None),
        (mark.requires_mlx("<0.33"), M5, "needs MLX <0.33; this is 0.33.0.dev1+abc"),
        (mark.requires_mlx(">=0.1"), MAX, "needs MLX >=0.1; this is an unknown version"),
        (mark.requires_mlx(">=0.1"), replace(MAX, simulated=True), None),
        (mark.requires_mlx, replace(BLANK, mlx_error="it crashed"), "needs MLX; it crashed"),
        (mark.requires_nax, M5, None),
        (mark.requires_nax, MAX, "needs the GPU's matrix units (NAX); this is M3 Max, where that is unknown"),
        (mark.requires_device(" GPU"), CUDA, None),
        (mark.requires_device(name="cpu"), MAX, "needs the cpu as the default device; it is the gpu"),
    ],
)
def test_what_was_needed_and_found(marker, hardware, message):
    assert shortfall(marker.mark, hardware, builtin_chips()) == message


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        (mark.requires_chip(["M1", "M2"]), "must be text"),
        (mark.requires_chip("M1", reson="x"), "'reson'"),
        (mark.requires_chip("M1", reason=1), "reason must be text"),
        (mark.requires_memory, "'gb'"),
        (mark.requires_memory(gib=8), "'gib'"),
        (mark.requires_memory(8, 16), "too many"),
        (mark.requires_memory("lots"), "not a number of GiB"),
        (mark.requires_memory(True), "not a number of GiB"),
        (mark.requires_memory(32 * 2**30), "out of range"),
        (mark.requires_bandwidth(float("nan")), "finite"),
        (mark.requires_bandwidth(-1), "not negative"),
        (mark.requires_gpu_cores(7.5), "whole number"),
        (mark.requires_backend(), "at least one"),
        (mark.requires_backend("metal", "mps"), "'mps' is not one of"),
        (mark.requires_bare_metal(False), "too many"),
        (mark.requires_macos(26.2), "not a version specifier"),
        (mark.requires_macos("26.2"), 'such as ">=26.2"'),
        (mark.requires_macos(""), "not a version specifier"),
        (mark.requires_mlx("=>0.32"), "not a version specifier"),
        (mark.requires_device, "'name'"),
        (mark.requires_device("metal"), "not one of gpu, cpu"),
    ],
)
def test_a_malformed_marker_is_an_error_on_any_machine(marker, cause):
    for hardware in (MAX, BLANK):
        with pytest.raises(ValueError, match=cause):
            shortfall(marker.mark, hardware, builtin_chips())
