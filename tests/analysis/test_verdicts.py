import itertools

import pytest

from pytest_mlx.analysis.baseline import Past, find_baseline
from pytest_mlx.results.acceptance import Acceptance
from tests.analysis.series import ID, Series, result, run


def test_no_history_is_new_and_passes_unless_asked():
    found = Series(saved=0).step()
    assert (found.verdict, found.memory_verdict, found.failure) == ("new", "new", None)
    assert "no baseline" in Series(saved=0).step(fail_on={"new"}).failure


@pytest.mark.parametrize(
    ("saved", "work", "verdict"),
    [
        (5, 1.04, "same"),
        (5, 1.1, "slower"),
        (5, 0.9, "faster"),
        (3, 1.1, "slower"),
        (2, 1.15, "same"),
        (1, 1.3, "slower"),
    ],
)
def test_verdicts(saved, work, verdict):
    found = Series(saved).step(work)
    assert (found.verdict, found.change.estimate) == (verdict, pytest.approx(work - 1))
    assert found.change.low < found.change.estimate < found.change.high


def test_the_message_has_baseline_change_interval_and_commit():
    failure = Series().step(1.5).failure
    for part in (
        "+50.0%",
        "interval +",
        "baseline 1.00 s",
        "5 saved runs",
        "commit c0004",
        "pytest-mlx accept",
    ):
        assert part in failure


@pytest.mark.parametrize(("tolerance", "work", "verdict"), [(0.2, 1.15, "same"), (0.025, 1.04, "slower")])
def test_tolerances(tolerance, work, verdict):
    assert Series(saved=10).step(work, tolerance=tolerance).verdict == verdict


def test_a_slow_run_never_becomes_the_baseline():
    series = Series()
    assert {series.step(1.3, save=True).verdict for _ in range(30)} == {"slower"}
    assert series.step().verdict == "same"


def test_one_stray_run_in_the_history_moves_nothing():
    series = Series(saved=4)
    series.step(0.5, save=True)
    assert (series.step().verdict, series.step(1.15).verdict) == ("same", "slower")


@pytest.mark.parametrize("step", [0.002, 0.01, 0.03])
def test_small_steps_cannot_creep_past(step):
    series = Series(noise=0.005)
    works = [(1 + step) ** count for count in range(1, 100)]
    failed_at = next(work for work in works if series.step(work, save=True).verdict == "slower")
    assert failed_at < 1.1


def test_a_lasting_improvement_is_held():
    series = Series()
    for _ in range(3):
        series.step(0.7, save=True)
    assert (series.step(0.7).verdict, series.step(1.0).verdict) == ("same", "slower")


def test_a_slowdown_is_measured_again_before_it_fails():
    series = Series()
    before = series.measurements
    assert series.step([1.5, 1.0]).verdict == "same"
    assert series.step([1.5, 1.5]).verdict == "slower"
    assert series.measurements - before == 4


@pytest.mark.parametrize("kind", [None, "bandwidth"])
def test_a_slow_machine_is_waited_for_and_then_inconclusive(kind):
    series = Series(kind=kind)
    assert series.step(machine=[1.5, 1.0]).verdict == "same"
    found = series.step(machine=1.5)
    assert (found.verdict, found.failure, len(series.pauses)) == ("inconclusive", None, 3)
    assert "the machine itself is slow" in found.reason
    assert "--mlx-fail-on" in series.step(machine=1.5, fail_on={"inconclusive"}).failure


def test_slow_code_is_seen_on_a_slow_machine():
    assert Series().step(2, machine=1.3).verdict == "slower"


@pytest.mark.parametrize(
    ("kind", "work", "verdict"),
    [("matmul", 1.2, "inconclusive"), ("matmul", 2, "slower"), (None, 1.2, "slower")],
)
def test_a_slow_machine_may_slow_a_built_in_kernel_more_than_its_control(kind, work, verdict):
    assert Series(kind=kind).step(work, machine=1.35).verdict == verdict


def test_a_built_in_kernel_is_judged_on_absolute_speed():
    found = Series(kind="bandwidth").step(1.3, machine=1 / 1.3)
    assert (found.verdict, found.change.estimate) == ("same", pytest.approx(0))


def test_work_that_does_not_follow_the_control_is_judged_by_the_clock():
    series = Series(spread=0.001)
    assert series.step(1.5, machine=1 / 1.5).verdict == "same"
    assert series.step(1.5).verdict == "slower"
    assert series.step(machine=1.5).verdict == "inconclusive"


@pytest.mark.parametrize(("bare_metal", "failures"), [(True, [False, False, True]), (False, [False] * 3)])
def test_the_third_inconclusive_run_in_a_row_fails_on_bare_metal(bare_metal, failures):
    series = Series(bare_metal=bare_metal)
    series.step(machine=1.5, save=True)
    series.step(save=True)
    assert [bool(series.step(machine=1.5, save=True).failure) for _ in range(3)] == failures


def test_a_new_mlx_that_slows_the_control_too_is_slower():
    found = Series().step(machine=1.3, mlx="0.33.0")
    assert found.verdict == "slower"
    assert "MLX 0.32.5 -> 0.33.0" in found.failure


def test_a_new_mlx_that_speeds_up_only_the_control_is_no_regression():
    series = Series()
    assert {series.step(1.3, machine=1 / 1.3, mlx="0.33.0", save=True).verdict for _ in range(15)} == {"same"}
    assert series.step(1.3 * 1.1, machine=1 / 1.3, mlx="0.33.0").verdict == "slower"


def test_an_acceptance_is_honoured_once_and_outlives_its_file():
    series = Series()
    series.step(2, save=True)
    series.acceptances = [Acceptance("one", (ID,), "more precise")]
    assert series.step(2).verdict == "new"  # a pull request saves nothing
    found = series.step(2, save=True, fail_on={"new"})
    assert (found.verdict, found.reason, found.failure) == ("new", "accepted: more precise", None)
    assert (series.step(2).verdict, series.step(4).verdict) == ("same", "slower")
    series.acceptances = []
    assert (series.step(2).verdict, series.step(4).verdict) == ("same", "slower")


@pytest.mark.parametrize(("peak", "verdict"), [(1.04e8, "same"), (1.2e8, "larger"), (0.8e8, "smaller")])
def test_memory_has_its_own_verdict_even_on_a_slow_machine(peak, verdict):
    found = Series(saved=1).step(machine=2, peak_memory_bytes=int(peak))
    assert (found.memory_verdict, bool(found.failure)) == (verdict, verdict == "larger")


def test_memory_cannot_creep_either():
    series = Series()
    peaks = [int(1e8 * 1.004**count) for count in range(1, 40)]
    assert next(peak for peak in peaks if series.step(peak_memory_bytes=peak, save=True).failure) < 1.06e8


def test_the_interval_widens_with_the_number_of_benchmarks():
    few, many = (Series(benchmarks=count).step().change.high for count in (1, 100))
    assert many > 1.5 * few


@pytest.mark.parametrize("drift", [0, 0.15])
def test_error_rates_with_a_spread_of_one_and_a_half_percent(drift):
    histories = [Series(noise=0.015, drift=drift, seed=seed) for seed in range(300)]
    false_failures = sum(bool(series.step().failure) for series in histories for _ in range(3))
    caught = sum(series.step(1.1).verdict == "slower" for series in histories)
    assert false_failures <= 3  # of 300 runs of three benchmarks
    assert caught >= 285


def test_a_late_run_from_before_an_acceptance_does_not_reopen_it():
    series = Series()
    late = series.past[-1].result
    series.acceptances = [Acceptance("one", (ID,), "why", time=series.past[-1].run.time)]
    for _ in range(3):
        series.step(2, save=True)
    series.past.append(Past(late, run(99, late)))
    assert (series.step(2).verdict, series.step(4).verdict) == ("same", "slower")


def test_a_peak_that_wanders_between_calls_has_to_move_further():
    series = Series(saved=1, peak_memory_wander=0.3)
    assert [series.step(peak_memory_bytes=peak).memory_verdict for peak in (15 * 10**7, 2 * 10**8)] == [
        "same",
        "larger",
    ]


def test_a_benchmark_that_has_never_passed_does_not_read_its_whole_past():
    failed = result(verdict="new", outcome="xfailed")
    assert not find_baseline(itertools.repeat(Past(failed, run(1, failed)))).good


@pytest.mark.parametrize(
    ("control", "response", "verdict"),
    [
        ("dispatch", (0.5, 0.0), "inconclusive"),
        ("compute", (0.0, 0.0), "inconclusive"),
        ("compute", (0.5, 0.0), "slower"),
    ],
)
def test_a_small_rest_on_a_much_slower_machine_counts_only_for_work_that_keeps_in_step(
    control, response, verdict
):
    series = Series(control_name=control, control_response={control: response})
    assert (series.step(1.12, machine=1.63).verdict, series.step(1.12).verdict) == (verdict, "slower")


def test_a_lucky_first_run_does_not_shut_out_the_next_ones():
    series = Series(saved=1, control_response={"memory": (0.5, 0.0)})
    assert series.step(machine=1.9).verdict == "inconclusive"
    assert [series.step(machine=1.9, save=True).verdict for _ in range(4)] == ["same"] * 4
    assert series.step(1.1, machine=1.9).verdict == series.step(1.1).verdict == "slower"


def test_a_young_history_takes_in_neither_slower_code_nor_a_slow_built_in_kernel():
    assert Series(saved=1).step(1.15, machine=1.9, save=True).verdict == "inconclusive"
    assert Series(saved=1, kind="bandwidth").step(machine=1.9, save=True).verdict == "inconclusive"


def test_a_control_that_is_steady_only_within_runs_is_not_chosen():
    series = Series(saved=0, control_spread={"dispatch": 0.009, "compute": 0.015})
    for dispatch in (1.0, 1.4, 0.9, 1.3, 1.0):
        series.step(save=True, control_seconds={"dispatch": dispatch, "compute": 1.0})
    assert series.step(1.1, control_seconds={"dispatch": 1.2, "compute": 1.0}).verdict == "slower"


def test_three_rough_measurements_show_what_one_cannot():
    series = Series(control_spread={"memory": 0.08}, spread=0.08)
    found = series.step([1.055, 1.06, 1.065])
    assert (found.verdict, found.seconds) == ("slower", 1.06)
    assert found.change.low > 0
    assert series.step([1.03, 1.04, 1.065]).verdict == "same"
