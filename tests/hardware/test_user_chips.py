import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.hardware.chips import Bin, builtin_chips, extended_table


def bins(name, *lines):
    return [(one.gpu_cores, one.bandwidth_gbs) for one in extended_table(lines)[name]]


@pytest.mark.parametrize(
    "line",
    [
        "M7 Max: bandwidth=700 gpu_cores=48 cpu_cores=18 memory=48|64 tflops=90",
        "apple m7max :Bandwidth = 700 GB/s, GPU-cores=48, cpu_cores=18, memory=48GB | 64GB, TFLOPS=90 # ?",
    ],
)
def test_a_new_chip(line):
    assert extended_table([line])["M7 Max"] == (Bin(700, 48, 18, (48, 64), 90),)


def test_corrections_leave_the_built_in_table_alone():
    assert bins("M3 Max", "M3 Max: bandwidth=310 gpu_cores=30") == [(30, 310), (40, 400)]
    assert bins("M3 Max", "M3 Max: bandwidth=350 gpu_cores=36") == [(30, 300), (40, 400), (36, 350)]
    assert bins("M3 Max", "M3 Max: bandwidth=390") == [(30, 390), (40, 390)]
    assert [one.bandwidth_gbs for one in builtin_chips()["M3 Max"]] == [300, 400]


def test_a_correction_keeps_what_it_does_not_name():
    lower, _ = extended_table(["M3 Max: bandwidth=310 gpu_cores=30"])["M3 Max"]
    assert lower == Bin(310, 30, 14, (36, 96), 10.5)
    assert bins("M6", "M6: bandwidth=160 gpu_cores=12 memory=16") == [(12, 160), (12, 170)]


def test_bins_that_differ_only_in_memory():
    lines = ["M7: bandwidth=160 gpu_cores=12 memory=16", "M7: bandwidth=180 gpu_cores=12 memory=32"]
    assert bins("M7", *lines) == [(12, 160), (12, 180)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("M7 Max 700", "a line looks like"),
        ("H100: bandwidth=3350", "a line looks like"),
        ("M7: gpu_cores=10", "bandwidth is missing"),
        ("M7: bandwith=100", "'bandwith' is not one of"),
        ("M7: bandwidth=fast", "not a number"),
        ("M7: bandwidth=0", "more than 0"),
        ("M7: bandwidth=1 bandwidth=2", "given twice"),
        ("M7: bandwidth=1 gpu_cores=1.5", "not a whole number"),
        ("M7: bandwidth=1 memory=16", "gpu_cores is needed"),
        ("M7: bandwidth=1 tflops=16", "gpu_cores is needed"),
        ("M7: bandwidth=1 gpu_cores=8 tflops=0", "more than 0"),
    ],
)
def test_a_bad_line_is_quoted(line, cause):
    with pytest.raises(ValueError, match=cause) as error:
        extended_table([line])
    assert line in str(error.value)


WORDS = st.sampled_from(
    [" bandwidth=", " gpu_cores=", " memory=", "1", "0", ".5", "|", "nan", "1e999", "=", "-"]
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(WORDS | st.text(max_size=1), max_size=5).map("".join))
def test_any_line_is_refused_or_gives_a_usable_bandwidth(rest):
    try:
        (entry,) = extended_table([f"M7: bandwidth={rest}"])["M7"]
    except ValueError:
        return
    assert 0 < entry.bandwidth_gbs < float("inf")
