"""MACHINE: a Mac's name, a machine file or a result file."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.hardware.chips import builtin_chips, extended_table
from pytest_mlx.hardware.detect import detect, read_machine_file
from pytest_mlx.hardware.info import GIB, HardwareInfo
from pytest_mlx.hardware.machines import every_mac, machine_of, read_hardware, read_machine
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.result_file import dump_run

MACHINES = Path(__file__).parents[1] / "data" / "machines"
CHIPS = builtin_chips()
PAGE = 16384  # macOS rounds its limits to pages
CARD = HardwareInfo("Unknown", 128, None, None, "NVIDIA H100", "cuda", gpu_memory_gb=80)
SUITE = (
    Result("read", 1e-3, "gpu", kind="bandwidth", name="read", bandwidth_gbs=2900),
    Result("copy", 1e-3, "gpu", kind="bandwidth", name="copy", bandwidth_gbs=2700),
    Result("impossible", 1e-3, "gpu", "failed", kind="bandwidth", name="add", bandwidth_gbs=9000),
    Result("in a cache", 1e-3, "gpu", kind="sweep", name="1 MiB", bandwidth_gbs=8000),
    Result("latency", 2e-5, "gpu", kind="dispatch", name="latency"),
    Result("float32", 1e-3, "gpu", kind="matmul", name="float32", gflops=900_000),
    Result("float16", 1e-3, "gpu", kind="matmul", name="float16", gflops=650_000),
    Result("bfloat16", 1e-3, "gpu", kind="matmul", name="bfloat16", gflops=700_000),
    Result("the project's own", 1e-6, "gpu", bandwidth_gbs=7000, gflops=800_000),
)


def read(text, folder=MACHINES, chips=CHIPS):
    return read_machine(text, folder, chips)


def detected(name):
    return detect(read_machine_file(MACHINES / f"{name}.json"))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("M3 Max", "M3 Max 30-core 36GB"),
        ("M3 Max 64GB", "M3 Max 40-core 64GB"),
        ("M3 Max 40-core", "M3 Max 40-core 48GB"),
        ("M2 Max 96GB", "M2 Max 38-core 96GB"),
        ("M1 16GB", "M1 7-core 16GB"),
        ("m116gb", "M1 7-core 16GB"),
        ("M1 8 cores 8 GiB", "M1 8-core 8GB"),
        (" apple  m2max, 30-Core, 32 gib\r\n", "M2 Max 30-core 32GB"),
        ("M2Ultra192GB", "M2 Ultra 60-core 192GB"),
        ("A18 Pro 8GB", "A18 Pro 5-core 8GB"),
    ],
)
def test_what_is_left_out_is_the_lowest_that_fits(text, name):
    assert read(text).name == name


def test_a_name_gives_every_figure():
    mac = read("M3 Max 64GB")
    assert (mac.bandwidth_gbs, mac.tflops, mac.measured, mac.dispatch_seconds) == (400, 14, False, None)
    hardware = mac.hardware
    assert (hardware.total_memory_gb, hardware.gpu_cores, hardware.cpu_cores) == (64, 40, 16)
    assert (hardware.backend, hardware.nax, hardware.simulated) == ("metal", False, True)
    assert hardware.max_working_set_gb * GIB == pytest.approx(mac.limit_bytes)
    assert hardware.max_buffer_gb * GIB == pytest.approx(mac.buffer_bytes)
    assert read("M5").hardware.nax
    assert [read(f"M6 {size}GB").bandwidth_gbs for size in (16, 24)] == [153, 170]


@pytest.mark.parametrize(
    ("text", "working_set", "buffer"),
    [
        ("M2 8GB", 5726633984, 4294967296),
        ("M1 Pro 16GB", 12713115648, 9534832640),
        ("M4 24GB", 19069665280, 14302248960),
        ("M6 32GB", 26800603136, 20100448256),
        ("M5 Max 36GB", 30150672384, 22613000192),
        ("M4 Pro 48GB", 40200896512, 30150672384),
        ("M5 Max 64GB", 55662788608, 41747087360),
        ("M5 Max 128GB", 115448725504, 86586540032),
        ("M3 Ultra 256GB", 239143780000, None),
        ("M3 Ultra 512GB", 498216210000, None),
    ],
)
def test_limits_are_those_that_macs_have_logged(text, working_set, buffer):
    mac = read(text)
    assert mac.limit_bytes == pytest.approx(working_set, abs=2 * PAGE)
    if buffer:
        assert mac.buffer_bytes == pytest.approx(buffer, abs=2 * PAGE)


def test_every_mac_is_listed_once_in_order_and_parses_back():
    macs = every_mac(CHIPS)
    sold = {
        f"{chip} {one.gpu_cores}-core {size}GB"
        for chip, bins in CHIPS.items()
        for one in bins
        for size in one.memory_gb
    }
    assert sorted(mac.name for mac in macs) == sorted(sold)
    order = [(mac.hardware.total_memory_gb, mac.bandwidth_gbs) for mac in macs]
    assert order == sorted(order)
    for mac in macs:
        assert mac.tflops
        assert read(mac.name) == mac


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("M3 Max 30-core 64GB", "no Mac is sold as .* M3 Max 30-core 36GB, M3 Max 40-core 48GB, "),
        ("M1 0GB", "no Mac is sold as"),
        ("M4 Ultra", "none; mlx_chips adds one"),
        ("M9 Max 64GB", "none; mlx_chips adds one"),
        ("M3 Maxx 64GB", 'did you mean "M3 Max"'),
        ("M1 16", 'such as .*"M1 16GB"'),
        ("M1 16GB 32GB", "is not a machine"),
        ("cuda", "is not a machine"),
        ("", "is not a machine"),
        ("gone.json", "cannot be read"),
        ("github-intel-vm.json", "bandwidth or memory is unknown"),
    ],
)
def test_what_is_no_machine_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


PARTS = st.sampled_from(["M1", "M3 Max", " ", ",", "16", "GB", "-core", "8"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(PARTS | st.characters(exclude_characters="/~"), max_size=5).map("".join))
def test_any_text_is_refused_or_gives_a_mac(text):
    try:
        mac = read(text)
    except ValueError:
        return
    assert read(mac.name) == mac


def test_a_projects_chip_takes_the_limits_of_the_next_smaller_size():
    chips = extended_table(["M7: bandwidth=200 gpu_cores=14 memory=12|40 tflops=30"])
    small, large = read("M7", chips=chips), read("M7 40GB", chips=chips)
    assert (small.name, small.tflops, small.limit_bytes) == ("M7 14-core 12GB", 30, 8 * GIB)
    assert large.limit_bytes == pytest.approx(0.78 * 40 * GIB)


def test_a_machine_file_keeps_its_own_limits():
    mac = read("m1-16gb.json")
    assert (mac.name, mac.limit_bytes, mac.buffer_bytes) == ("m1-16gb.json", 11453251584, 8589934592)
    assert (mac.bandwidth_gbs, mac.tflops, mac.hardware.simulated) == (68.25, 2.32, True)


def test_a_detected_mac_is_named_as_it_is_sold():
    mac = machine_of(detected("m3-max-128gb"), CHIPS)
    assert (mac.name, mac.tflops, mac.limit_bytes) == ("M3 Max 40-core 128GB", 14, 115448725504)


def test_the_matrix_units_rate_needs_the_matrix_units():
    hardware = detected("m5-max-36gb")
    assert machine_of(replace(hardware, nax=True), CHIPS).tflops == 56
    assert machine_of(replace(hardware, nax=False), CHIPS).tflops is None


def test_a_result_file_gives_its_measured_ceilings(tmp_path):
    (tmp_path / "run.json").write_text(dump_run(Run(CARD, SUITE)))
    card = read("run.json", tmp_path)
    assert (card.bandwidth_gbs, card.tflops, card.dispatch_seconds, card.measured) == (2900, 700, 2e-5, True)
    assert (card.name, card.limit_bytes, card.buffer_bytes) == ("run.json", 80 * GIB, None)
    assert card.hardware == read_hardware("run.json", tmp_path, CHIPS) == replace(CARD, simulated=True)


@pytest.mark.parametrize(
    "run",
    [
        Run(CARD),
        Run(CARD, SUITE[:6]),
        Run(CARD, tuple(replace(result, device="cpu") for result in SUITE)),
        Run(replace(CARD, simulated=True), SUITE),
    ],
    ids=["empty", "only float32", "on the CPU", "another machine's times"],
)
def test_a_result_file_without_ceilings_can_only_select_tests(tmp_path, run):
    (tmp_path / "run.json").write_text(dump_run(run))
    with pytest.raises(ValueError, match="--mlx-suite=only"):
        read("run.json", tmp_path)
    assert read_hardware("run.json", tmp_path, CHIPS).backend == "cuda"


@pytest.mark.parametrize(
    "damage",
    [
        {"hardware": None},
        {"results": [3]},
        {"results": [vars(SUITE[0]) | {"bandwidth_gbs": "fast"}]},
        {"results": [vars(SUITE[0]) | {"bandwidth_gbs": -1}]},
    ],
)
def test_a_damaged_result_file_is_refused(tmp_path, damage):
    (tmp_path / "run.json").write_text(json.dumps(json.loads(dump_run(Run(CARD, SUITE))) | damage))
    with pytest.raises(ValueError, match=r"is damaged|number"):
        read("run.json", tmp_path)
