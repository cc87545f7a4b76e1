"""The verdict on peak, total and retained memory, and what a failure says of it."""

import pytest

from tests.judge.series import Series

MIB = 2**20
FIGURES = ("peak", "total", "retained")
USUAL = {f"{name}_memory_bytes": 100 * MIB for name in FIGURES}


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("name", FIGURES)
def test_each_figure_is_judged_and_named(name, timed):
    series = Series(saved=1, **USUAL)
    found = [
        series.step(timed=timed, **USUAL | {f"{name}_memory_bytes": size * MIB}) for size in (90, 104, 110)
    ]
    assert [result.memory_verdict for result in found] == ["smaller", "same", "larger"]
    assert [result.outcome for result in found] == ["passed", "passed", "failed"]
    assert found[-1].memory_reason == f"{name} memory is larger: 110 MiB against a baseline of 100 MiB"


def test_the_cache_is_not_judged():
    series = Series(saved=1, cache_memory_bytes=MIB)
    assert series.step(cache_memory_bytes=100 * MIB).memory_verdict == "same"


def test_a_leak_fails_until_the_baseline_has_it():
    assert Series(saved=3).step(growth_bytes_per_call=4096).failure.startswith("memory leak: 4 KiB more")
    assert (
        Series(saved=3, growth_bytes_per_call=4096).step(growth_bytes_per_call=4096).memory_verdict == "same"
    )


def test_a_figure_that_the_baseline_lacks_is_not_growth_from_nothing():
    assert Series(saved=12).step(**USUAL).memory_verdict == "same"
    assert Series(saved=12, method=2).step(peak_memory_bytes=10**10).memory_verdict == "new"


@pytest.mark.parametrize("name", FIGURES)
def test_small_steps_cannot_add_up(name):
    series = Series(saved=11, **USUAL)
    for number in range(300):
        grown = USUAL | {f"{name}_memory_bytes": round(100 * MIB * 1.0015**number)}
        if series.step(save=True, timed=False, **grown).memory_verdict == "larger":
            break
        del series.past[:-3]
    assert number == 33


def test_a_trade_is_stated_as_one():
    series = Series(saved=10, **USUAL)
    assert (
        series.step(0.62, **USUAL | {"peak_memory_bytes": 124 * MIB}).reason
        == "38% faster; 24% more peak memory"
    )
    traded = series.step(1.5, **USUAL | {"total_memory_bytes": 25 * MIB})
    assert traded.reason.startswith("75% less total memory; ")
    assert traded.reason.endswith("% slower")
    assert series.step(1.5, **USUAL | {"peak_memory_bytes": 124 * MIB}).reason is None
