import pytest

from pytest_mlx.bench.ceilings import find_peak
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.judge.limits import Peak, bandwidth_limit
from pytest_mlx.judge.verdicts import slow_conditions
from pytest_mlx.options import get_options
from pytest_mlx.report.wording import explain, plain
from pytest_mlx.suite.bodies import describe_bandwidth, find_floors

MAC = HardwareInfo("M3 Max", 64, 400, None, backend="metal", virtual=False, min_bandwidth_gbs=300)
GUEST = HardwareInfo("M1", 7, 68.25, None, backend="metal", virtual=True)
NVIDIA = HardwareInfo("Unknown", 128, 3352, None, backend="cuda", virtual=False)
PEAK = Peak(400, 300, "the M3 Max profile")


@pytest.mark.parametrize(
    ("hardware", "device", "changes", "peak"),
    [
        (MAC, "gpu", {}, PEAK),
        (MAC, "cpu", {}, PEAK),
        (NVIDIA, "gpu", {}, Peak(3352, 3352, "NVML")),
        (NVIDIA, "cpu", {}, None),
        (MAC, "gpu", {"peak_bandwidth": 50}, Peak(50, 50, "--mlx-peak-bandwidth")),
        (MAC, "gpu", {"peak_bandwidth": 50, "simulate": "M1"}, None),
    ],
)
def test_where_the_peak_comes_from(pytester, hardware, device, changes, peak):
    assert find_peak(hardware, device, get_options(pytester.parseconfig())._replace(**changes)) == peak


@pytest.mark.parametrize(
    ("hardware", "device", "asked", "best", "each"),
    [
        (MAC, "gpu", None, 0.6, 0.3),
        (NVIDIA, "gpu", None, 0.6, 0.3),
        (MAC, "gpu", 0.9, 0.9, 0.3),
        (MAC, "gpu", 0.2, 0.2, 0.1),
        (MAC, "gpu", 0, None, None),
        (MAC, "cpu", None, None, None),
        (GUEST, "gpu", None, None, None),
        (GUEST, "gpu", 0.4, 0.4, None),
    ],
)
def test_only_a_bare_metal_gpu_has_floors_by_default(hardware, device, asked, best, each):
    floors = find_floors(hardware, device, PEAK, asked)
    assert (floors.best, floors.each) == (best, pytest.approx(each))
    assert ("No minimum is enforced" in describe_bandwidth(floors, ("add", 200), True)) == (best is None)


def bandwidth_failure(kernel, gbs, floor, peak, conditions):
    return (
        "\n".join(plain(explain(bandwidth_limit(kernel, gbs, floor, peak) + slow_conditions(conditions))))
        or None
    )


def test_an_uncertain_bin_gets_the_benefit_of_the_doubt_at_both_ends():
    assert bandwidth_failure("add", 180, 0.6, PEAK, {}) is None
    assert bandwidth_failure("add", 420, None, PEAK, {}) is None
    assert "measuring error" in bandwidth_failure("add", 421, None, PEAK, {})
    assert "the bin is uncertain" in describe_bandwidth(
        find_floors(MAC, "gpu", PEAK, None), ("add", 200), True
    )


def test_a_shortfall_gives_measured_expected_and_causes():
    message = bandwidth_failure("add", 150, 0.6, PEAK, {"power": "battery"})
    assert "measured 150.0 GB/s, 50% of the 300 GB/s peak" in message
    assert "expected at least 180.0 GB/s (60%)" in message
    assert "it runs on battery" in message


def test_a_deselected_floor_is_not_reported_as_passed():
    assert "No minimum is enforced" in describe_bandwidth(
        find_floors(MAC, "gpu", PEAK, None), ("add", 1), None
    )
