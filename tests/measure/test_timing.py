import itertools
import math
import random

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.measure.comparison import compare, estimate_speedup
from pytest_mlx.measure.memory import clear_caches, measure_memory
from pytest_mlx.measure.stopping import StoppingRule, relative_spread
from pytest_mlx.measure.timing import time_workload
from pytest_mlx.measure.workload import Workload

MIB = 2**20
NOISY = [1.0, 1.5] * 30


def started(fn, *args, **options):
    workload = Workload(fn, args, **options)
    workload.first_call()
    clear_caches()
    return workload


def scripted(*seconds):
    """A workload on a clock of its own: its calls take these times, and then the last for ever."""
    script, now = list(seconds), [0.0]

    def call():
        now[0] += script.pop(0) if len(script) > 1 else script[0]

    return started(call, clock=lambda: now[0])


@pytest.mark.parametrize(
    ("samples", "elapsed", "done"),
    [
        ([1.0] * 4, 99, False),
        (NOISY[:5], 1.0, True),
        ([1.0] * 19, 0.5, False),
        ([1.0] * 20, 0.5, True),
        ([1.0] * 60, 0.4, False),
        (NOISY, 0.5, False),
        (NOISY * 2, 0.5, True),
    ],
)
def test_it_stops_on_precision_or_on_its_budget(samples, elapsed, done):
    assert StoppingRule().done(samples, elapsed) is done


def test_it_is_warm_once_times_stop_falling():
    assert not StoppingRule().warm([9, 8, 7, 6, 5, 4], 0.01)
    assert StoppingRule().warm([9, 4, 4, 4, 4, 4], 0.01)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(1e-6, 10), min_size=2, max_size=50), st.floats(1e-3, 1e3))
def test_the_spread_does_not_depend_on_the_unit(samples, scale):
    assert relative_spread([one * scale for one in samples]) == pytest.approx(
        relative_spread(samples), abs=1e-6
    )


def test_compiling_and_warming_up_stay_out_of_the_figure():
    found = time_workload(scripted(5, 3, 2, 1, 0.5, 0.25), StoppingRule(max_seconds=60))
    assert set(found.samples) == {0.25}


def test_short_calls_are_batched():
    found = time_workload(scripted(2**-16), StoppingRule(max_seconds=60))
    assert (found.seconds, found.calls_per_sample) == (pytest.approx(2**-16, rel=1e-5), 263)


def test_compare_finds_the_ratio():
    found, _ = compare(scripted(0.75), scripted(0.25), StoppingRule(max_seconds=0.01))
    assert (found.low, found.speedup, found.high) == pytest.approx((3, 3, 3))


def test_the_speedups_interval_covers_the_truth_in_spite_of_stalls():
    generator = random.Random(1)

    def interval(truth):
        noise = [generator.gauss(0, 0.05) + generator.choice([0] * 18 + [-1, 1]) for _ in range(30)]
        return estimate_speedup([math.log(truth) + one for one in noise])

    assert 930 <= sum(one.low <= 1 <= one.high for one in (interval(1) for _ in range(1000))) <= 970
    assert sum(interval(1.1).low > 1 for _ in range(1000)) >= 990


def test_peak_memory_is_the_rise_whatever_ran_before():
    a = mx.ones(MIB)
    alone = measure_memory(started(lambda: a + a))
    held = mx.ones(4 * MIB)
    mx.eval(held, mx.ones(MIB + 1000))
    assert measure_memory(started(lambda: a + a)).peak_bytes == alone.peak_bytes
    assert (alone.peak_bytes, alone.leak_bytes) == (a.nbytes, 0)


def test_growth_is_a_leak_unless_passed_state_holds_it():
    a, hidden = mx.ones(MIB), []

    def grow(store):
        store.append(a + a)
        return store[-1]

    assert measure_memory(started(lambda: grow(hidden))).leak_bytes == a.nbytes
    passed = measure_memory(started(grow, []))
    assert (passed.growth_bytes, passed.leak_bytes) == (a.nbytes, 0)


def test_garbage_in_a_cycle_is_no_leak():
    a = mx.ones(MIB)

    def litter():
        cycle = [a + a]
        cycle.append(cycle)
        return cycle[0]

    assert measure_memory(started(litter)).leak_bytes == 0


def test_a_leak_is_stopped_before_it_exhausts_the_machine():
    a, hidden = mx.ones(4 * MIB), []
    time_workload(
        started(lambda: hidden.append(a + a) or hidden[-1]), StoppingRule(max_seconds=60, precision=0)
    )
    assert len(hidden) * a.nbytes < 1024 * MIB


def test_a_leak_on_every_other_call_is_found():
    a, hidden, turns = mx.ones(MIB), [], itertools.count()

    def sometimes():
        output = a + a
        hidden.extend([output] * (next(turns) % 2))
        return output

    assert measure_memory(started(sometimes)).leak_bytes == a.nbytes // 2
