"""What must hold of the history's verdicts, over seeded series of four kinds."""

import itertools
import math
import random
import re
from dataclasses import replace

import pytest

from pytest_mlx.judge.baseline import find_baseline
from pytest_mlx.judge.limits import memory_limit
from pytest_mlx.judge.prediction import CONFIDENCE, margin
from pytest_mlx.report.summary import summarize
from pytest_mlx.report.wording import describe
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Acceptance, Past
from tests.judge.series import (
    GUEST,
    ID,
    MAC,
    Series,
    drifting,
    long_tailed,
    result,
    run,
    steady,
    two_speed,
)

SEEDS = range(20)
EVERY_NOISE = pytest.mark.parametrize("noise", [steady, long_tailed, two_speed, drifting])
EITHER_MACHINE = pytest.mark.parametrize("hardware", [MAC, GUEST], ids=["bare", "virtual"])


def notes_on(found):
    return " ".join(summarize(run(0, found)).notes)


def printed_seconds(text):
    return [
        float(n) * {"s": 1, "ms": 1e-3}[unit]
        for n, unit in re.findall(r"(?:now|baseline) ([\d.]+) (m?s)", text)
    ]


@EVERY_NOISE
def test_a_verdict_agrees_with_its_interval_and_its_two_times(noise):
    seen = set()
    for seed in SEEDS:
        generator, series = random.Random(seed), Series(1, noise, seed)
        for _ in range(25):
            tolerance = generator.choice([0.02, 0.05, 0.5])
            found = series.step(generator.choice([0.2, 0.9, 1, 1, 1.07, 1.3, 4]), tolerance=tolerance)
            series.step(save=True)
            change = found.change
            seen.add(found.verdict)
            assert change.low < change.estimate < change.high
            assert (found.verdict == "slower") == (change.estimate > tolerance and change.low > 0)
            assert (found.verdict == "faster") == (change.estimate < -tolerance and change.high < 0)
            assert (found.verdict == "same") == (
                abs(change.estimate) <= tolerance and change.high < 2 * tolerance
            )
            assert change.seconds / change.baseline_seconds == pytest.approx(1 + change.estimate)
            now, before = printed_seconds(describe(found.findings[0]))
            assert now / before == pytest.approx(1 + change.estimate, rel=0.01)
    assert seen == {"slower", "faster", "same", "inconclusive"}


@EVERY_NOISE
def test_unchanged_code_rarely_fails(noise):
    runs = [past.result for seed in SEEDS for past in Series(50, noise, seed).past]
    assert sum(one.outcome == "failed" for one in runs) <= len(runs) / 100


def test_the_interval_covers_the_next_run_when_the_assumed_noise_is_right():
    generator, missed = random.Random(0), 0
    for _ in range(4000):
        *times, new = (generator.gauss(0, 0.02) for _ in range(11))
        missed += new - sorted(times)[5] > margin(times, 0.02)
    assert 0 < missed <= 4000 * (1 - CONFIDENCE) / 2


@EVERY_NOISE
@pytest.mark.parametrize("luck", [0.9, 0.6, 0.01])
def test_no_single_lucky_run_makes_unchanged_code_fail(noise, luck):
    for seed, position in itertools.product(range(5), range(8)):
        series = Series(position, noise, seed)
        series.step(luck, save=True)
        for _ in range(7 - position):
            series.step(save=True)
        assert [series.step(save=True).outcome for _ in range(5)] == ["passed"] * 5


@pytest.mark.parametrize("position", range(1, 10))
def test_a_lucky_run_hides_no_regression(position):
    series = Series(position)
    for work in [0.5] + [1] * (9 - position):
        series.step(work, save=True)
    assert series.step(1.1).verdict == "slower"


@EITHER_MACHINE
@pytest.mark.parametrize("spell", [1, 3])
def test_slow_runs_that_passed_again_count_as_noise(hardware, spell):
    series = Series(15, hardware=hardware)
    assert [series.step(1.4, save=True).verdict for _ in range(spell)] == ["slower"] * spell
    series.step(save=True)
    assert series.step(1.4).verdict == "inconclusive"


@EVERY_NOISE
def test_a_regression_fails_on_every_retry(noise):
    for seed in range(5):
        series = Series(10, noise, seed)
        assert {series.step(4, save=True).verdict for _ in range(40)} == {"slower"}


def test_an_inconclusive_retry_does_not_clear_a_regression():
    series = Series(5, hardware=GUEST)
    assert [series.step(work, save=True).verdict for work in (2, 1.4, 2)] == [
        "slower",
        "inconclusive",
        "slower",
    ]


@pytest.mark.parametrize(
    ("noise", "step", "limit"),
    [
        (steady, 1.001, 1.07),
        (steady, 1.01, 1.08),
        (steady, 1.04, 1.09),
        (long_tailed, 1.03, 2),
        (drifting, 1.03, 2),
    ],
)
def test_small_steps_cannot_creep_past(noise, step, limit):
    for seed in range(5):
        series = Series(10, noise, seed)
        works = (step**count for count in range(1, math.ceil(math.log(limit, step)) + 1))
        assert any(series.step(work, save=True).outcome == "failed" for work in works)


def test_nor_can_they_on_a_machine_with_two_speeds():
    for seed in range(5):
        series = Series(10, two_speed, seed)
        assert any(series.step(1.03**count, save=True).outcome == "failed" for count in range(50))


@pytest.mark.parametrize("runs", [5, 12, 60])
def test_a_lasting_improvement_is_held(runs):
    series = Series(12)
    for _ in range(runs):
        series.step(0.7, save=True)
    assert (series.step(0.7).verdict, series.step(0.8).verdict) == ("same", "slower")


def test_a_virtual_machine_is_taken_to_be_noisy_until_ten_runs_show_otherwise():
    young, old = (Series(saved, hardware=GUEST) for saved in (5, 10))
    assert [one.step(1.1).verdict for one in (Series(5), young, old)] == ["slower", "inconclusive", "slower"]
    assert "--mlx-against" in notes_on(young.step())
    assert "--mlx-against" not in notes_on(old.step())


def test_the_stated_sensitivity_is_the_change_that_fails():
    series = Series(6, hardware=GUEST)
    least = int(re.search(r"slowdown of (\d+)%", notes_on(series.step()))[1]) / 100
    assert [series.step((1 + least) * one).verdict for one in (0.97, 1.03)] == ["inconclusive", "slower"]


def test_a_slowdown_is_measured_again_before_it_fails():
    series = Series()
    for works, verdict, count in [([1], "same", 1), ([2, 2, 1], "same", 3), ([3, 2, 4], "slower", 3)]:
        series.measurements = 0
        found = series.step(works)
        assert (found.verdict, series.measurements) == (verdict, count)
        assert found.seconds == pytest.approx(min(works), rel=0.03)


@pytest.mark.parametrize(
    ("hardware", "work", "third"), [(MAC, 1.12, "failed"), (MAC, 1, "passed"), (GUEST, 1.12, "passed")]
)
def test_three_inconclusive_runs_fail_on_bare_metal_unless_only_the_interval_is_wide(hardware, work, third):
    series = Series(6, hardware=hardware)
    for earlier in (1.5, 1, 1):
        series.step(earlier, save=True)
    found = [series.step(work, save=True) for _ in range(3)]
    assert [one.verdict for one in found] == ["inconclusive"] * 3
    assert [one.outcome for one in found] == ["passed", "passed", third]


def test_a_new_method_starts_a_new_baseline_and_says_so():
    series = Series(12, method=1)
    first = series.step(3, save=True, fail_on=["new"], peak_memory_bytes=3 * 10**8)
    assert (first.verdict, first.memory_verdict, first.outcome) == ("new", "new", "passed")
    assert "another pytest-mlx" in first.reason
    assert series.step(4).verdict == "slower"


def test_a_run_that_failed_only_a_limit_is_no_baseline_even_if_its_time_was_inconclusive():
    series = Series(3, hardware=GUEST)
    over = series.step(save=True, limits=memory_limit(10**8, 0, 1), peak_memory_bytes=9 * 10**7)
    assert (over.verdict, over.outcome, over.is_regression) == ("inconclusive", "failed", False)
    assert series.step().change.baseline_runs == 3


def test_a_wider_tolerance_counts_only_once_a_saved_run_has_it():
    series = Series(10)
    loosened = series.step(1.5, own_tolerance=0.9)
    assert (loosened.verdict, loosened.change.tolerance) == ("slower", 0.05)
    assert "widened to 90%" in loosened.failure
    retried = Series(10)
    assert [retried.step(1.5, save=True, own_tolerance=0.9).verdict for _ in range(2)] == ["slower"] * 2
    series.step(save=True, own_tolerance=0.9)
    assert series.step(1.5, own_tolerance=0.9).verdict == "same"
    assert series.step(1.5).verdict == "slower"


def test_runs_without_samples_are_compared_by_their_medians():
    series = Series(5, long_tailed)
    series.past = [Past(replace(past.result, samples=()), past.run) for past in series.past]
    found = series.step()
    assert (found.change.statistic, found.change.seconds) == ("median", found.seconds)


def test_an_acceptance_is_honoured_once_and_outlives_its_file():
    series = Series()
    series.acceptances = [Acceptance("one", (ID,), "exact", run(99).time)]
    assert [series.step(2, save=True).verdict == "new" for _ in range(3)] == [True, False, False]
    series.acceptances = []
    assert [series.step(work).verdict for work in (2, 4)] == ["same", "slower"]


def test_a_late_run_from_before_an_acceptance_does_not_reopen_it():
    series = Series()
    series.acceptances = [Acceptance("one", (ID,), "exact", run(4).time)]
    series.step(2, save=True)
    series.past.append(Past(result(verdict="same"), run(50)))
    assert (series.step(2).change.baseline_runs, series.step(4).verdict) == (1, "slower")


@EVERY_NOISE
@pytest.mark.parametrize(("peak", "verdict"), [(1.04, "same"), (1.06, "larger"), (0.5, "smaller")])
def test_memory_has_its_own_verdict_however_noisy_the_times(noise, peak, verdict):
    assert Series(5, noise).step(peak_memory_bytes=int(peak * 10**8)).memory_verdict == verdict


@pytest.mark.parametrize("step", [1.001, 1.02])
def test_memory_cannot_creep_either(step):
    series = Series(10)
    peaks = (int(10**8 * step**count) for count in range(math.ceil(math.log(1.06, step)) + 1))
    assert "larger" in [series.step(save=True, peak_memory_bytes=peak).memory_verdict for peak in peaks]


def test_a_benchmark_that_has_never_passed_does_not_read_its_whole_past():
    endless = (Past(result(verdict="new", outcome="failed"), run(-index)) for index in itertools.count())
    assert find_baseline(endless, [], Measurement(ID, 0.05, "gpu", samples=(1,)), run(0)).timed == ()
