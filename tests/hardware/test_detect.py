import csv
import json
from pathlib import Path

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import Chip
from pytest_mlx.hardware.detect import Snapshot, detect, read_machine_file

DATA = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA / "machines_expected.json").read_text())
ROWS = list(csv.DictReader((DATA / "apple_chips.csv").read_text().splitlines()))
GIB = 2**30


def recorded(name):
    return detect(read_machine_file(DATA / "machines" / f"{name}.json"))


def mac(brand, *, memory_gb=None, cpus=None, gpu_cores=None, sysctl=(), machine="arm64", **sections):
    facts = {"machdep.cpu.brand_string": brand, "hw.memsize": memory_gb and memory_gb * GIB}
    facts = {
        key: fact
        for key, fact in {**facts, "hw.physicalcpu": cpus, **dict(sysctl)}.items()
        if fact is not None
    }
    return detect(
        Snapshot(system="Darwin", machine=machine, sysctl=facts, gpu_core_count=gpu_cores, **sections)
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in (DATA / "machines").iterdir()))
def test_recorded_machine(name):
    hardware = recorded(name)
    assert {key: getattr(hardware, key) for key in EXPECTED[name]} == EXPECTED[name]


@pytest.mark.parametrize("cores_are_read", [True, False])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['chip']}-{row['cpu_cores']}-{row['gpu_cores']}")
def test_every_sold_configuration_gets_its_own_bandwidth(row, cores_are_read):
    cores = int(row["gpu_cores"])
    for memory_gb in map(int, row["memory_options_gb"].split("|")):
        hardware = mac(
            f"Apple {row['chip']}",
            memory_gb=memory_gb,
            cpus=int(row["cpu_cores"]),
            gpu_cores=cores if cores_are_read else None,
        )
        assert (hardware.chip_name, hardware.virtual) == (row["chip"], False)
        assert hardware.memory_bandwidth_gbs == float(row["peak_bandwidth_gbs"])
        assert not hardware.bandwidth_uncertain
        assert hardware.gpu_cores == cores or (hardware.gpu_cores is None and not cores_are_read)
        assert hardware.min_gpu_cores <= cores


@pytest.mark.parametrize("clue", [{"gpu_cores": 30}, {"cpus": 14}, {"memory_gb": 96}])
def test_any_one_clue_tells_the_smaller_bin(clue):
    hardware = mac("Apple M3 Max", **clue)
    assert (hardware.memory_bandwidth_gbs, hardware.gpu_cores) == (300, 30)


def test_with_no_clue_the_bin_is_uncertain():
    hardware = mac("Apple M3 Max")
    assert (hardware.memory_bandwidth_gbs, hardware.min_bandwidth_gbs) == (400, 300)
    assert (hardware.gpu_cores, hardware.min_gpu_cores) == (None, 30)
    assert hardware.bandwidth_uncertain


def test_a_guests_memory_and_cores_do_not_tell_the_bin():
    hardware = mac("Apple M4 Max (Virtual)", memory_gb=36, cpus=14)
    assert (hardware.chip_name, hardware.virtual, hardware.gpu_cores) == ("M4 Max", True, None)
    assert (hardware.memory_bandwidth_gbs, hardware.min_bandwidth_gbs) == (546, 410)


def test_a_core_count_in_no_table_is_kept_and_leaves_the_bin_uncertain():
    hardware = mac("Apple M4 Max", gpu_cores=36, memory_gb=36)
    assert (hardware.gpu_cores, hardware.bandwidth_uncertain) == (36, True)


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("M9 Max", Chip("M", 9, "Max")),
        ("M6 Ultra", Chip("M", 6, "Ultra")),
        ("M10", Chip("M", 10, "")),
        ("M5 Extreme", Chip("M", 5, "Extreme")),
    ],
)
def test_a_chip_in_no_table_is_named_and_borrows_no_figures(name, chip):
    hardware = mac(f"Apple {name}", memory_gb=32)
    assert (hardware.chip_name, hardware.chip) == (name, chip)
    assert (hardware.memory_bandwidth_gbs, hardware.gpu_cores) == (None, None)


@pytest.mark.parametrize(
    "sign",
    [
        {"sysctl": {"kern.hv_vmm_present": 1}},
        {"sysctl": {"hw.model": "VirtualMac2,1"}},
        {"gpu": {"device_name": "Apple Paravirtual device"}},
    ],
)
def test_any_one_sign_marks_a_virtual_machine(sign):
    assert mac("Apple M2 Pro", **sign).virtual is True


def test_hosted_runner_limits():
    hardware = recorded("github-m1-vm")
    assert (hardware.max_buffer_gb, round(hardware.max_working_set_gb, 2)) == (3.5, 4.67)


def test_rosetta_shows_the_real_chip():
    assert (recorded("rosetta-m4").rosetta, recorded("m1-16gb").rosetta) == (True, False)
    hidden = mac("VirtualApple @ 2.50GHz processor", machine="x86_64", gpu_model="Apple M1 Pro")
    assert (hidden.chip_name, hidden.rosetta, hidden.virtual) == ("M1 Pro", True, False)


@pytest.mark.parametrize(
    "snapshot",
    [
        Snapshot(),
        Snapshot(system="Windows", machine="AMD64"),
        Snapshot(system="Linux", machine="aarch64", gpu={"device_name": "Apple M1"}, gpu_core_count=8),
        Snapshot(system="Linux", machine="aarch64", host={"cpu_model": "Apple M4 Max", "virtual": True}),
        Snapshot(
            system="Darwin", machine="x86_64", gpu={"device_name": "Apple Paravirtualized Graphics Device"}
        ),
    ],
    ids=["nothing", "windows", "asahi", "docker-on-a-mac", "intel-guest"],
)
def test_not_apple_silicon_macos(snapshot):
    hardware = detect(snapshot)
    assert (hardware.chip_name, hardware.apple_silicon, hardware.rosetta) == ("Unknown", False, False)
    assert (hardware.memory_bandwidth_gbs, hardware.gpu_cores, hardware.total_memory_gb) == (None, None, None)


def test_cpu_tiers_go_by_name():
    assert recorded("m5-pro-15-cpus").cpu_tiers == {"Super": 5, "Performance": 10}
    assert recorded("github-intel-vm").cpu_tiers == {"Standard": 4}


@pytest.mark.parametrize(("megabytes", "gb"), [(0, None), (28672, 28)])
def test_a_wired_limit_of_zero_is_the_default_and_no_limit(megabytes, gb):
    assert mac("Apple M4", sysctl={"iogpu.wired_limit_mb": megabytes}).wired_limit_gb == gb


def test_a_mac_whose_metal_device_is_hidden_has_no_gpu():
    hardware = mac("Apple M1 (Virtual)", mlx={"version": "0.32.5", "backend": "cpu"})
    assert (hardware.chip_name, hardware.backend, hardware.has_gpu) == ("M1", "cpu", False)


def test_cuda_machine_in_a_container():
    hardware = detect(
        Snapshot(
            system="Linux",
            host={"memory_bytes": 2048 * GIB, "memory_limit_bytes": 128 * GIB},
            mlx={"backend": "cuda"},
            gpu={"device_name": "NVIDIA H100 80GB HBM3", "total_memory": 80 * GIB},
            nvml={"bus_width_bits": 5120, "max_memory_clock_mhz": 2619},
        )
    )
    assert (hardware.total_memory_gb, hardware.gpu_memory_gb) == (128, 80)
    assert (hardware.chip_name, hardware.memory_bandwidth_gbs, hardware.has_gpu) == ("Unknown", 3352.3, True)


def test_four_positional_fields_make_a_hashable_record():
    assert {HardwareInfo("M3 Max", 128, 400, 40)} == {
        HardwareInfo(chip_name="M3 Max", total_memory_gb=128, memory_bandwidth_gbs=400, gpu_cores=40)
    }
