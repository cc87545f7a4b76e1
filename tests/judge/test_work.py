"""The verdict on counted work, and its wording."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mlx.judge.baseline import find_baseline
from pytest_mlx.judge.reasons import regressions
from pytest_mlx.judge.verdicts import Interval, TimeChange, Verdict
from pytest_mlx.judge.work import against_history, cost_shares, weights_for
from pytest_mlx.counting.work import OperationWork, Work
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.json_file import BadFileError
from pytest_mlx.report import findings
from pytest_mlx.report.verdict_text import to_change
from pytest_mlx.report.work_text import describe_reason, work_fields
from pytest_mlx.results.records import METHOD, Change, Past, Result, Run
from pytest_mlx.results.result_file import dump_run, read_run
from tests.judge.series import Series

RUN = Run(HardwareInfo("M3 Max", 128, 400, 40, backend="metal"), versions={"MLX": "0.32.5"})


def matmuls(count, **fields):
    one = OperationWork(count, count * 10**9, count * 10**8, ("float16",))
    work = Work(one.calls, one.flops, one.bytes, 0, frozenset(one.dtypes), {"Matmul": one}, repeatable=True)
    return replace(work, **fields)


def saved(work, run=RUN, **fields):
    return Past(Result("test", 1.0, "gpu", work=work, **fields), run)


def change(work, *history, run=RUN):
    return against_history(work, "gpu", run, find_baseline(reversed(history)).counted, 0.05)


@pytest.mark.parametrize(("count", "verdict"), [(90, "less"), (100, "same"), (104, "same"), (110, "more")])
def test_one_saved_run_is_enough(count, verdict):
    assert change(matmuls(count), saved(matmuls(100))).verdict == verdict


def test_runs_without_a_count_are_no_baseline():
    assert change(matmuls(1)).verdict == change(matmuls(1), saved(None)).verdict == "new"


@given(st.lists(st.integers(0, 4), max_size=25))
def test_small_steps_cannot_add_up(steps):
    history, count = [saved(matmuls(100))], 100
    for step in steps:
        count += step
        verdict = change(matmuls(count), *history).verdict
        assert verdict == ("more" if count > 105 else "same")
        outcome = "failed" if verdict == "more" else "passed"
        history.append(saved(matmuls(count), work_verdict=verdict, outcome=outcome))


@pytest.mark.parametrize("verdict", ["slower", "inconclusive", "same"])
def test_added_work_that_failed_never_becomes_the_baseline(verdict):
    failed = saved(matmuls(120), verdict=verdict, work_verdict="more", outcome="failed", failure="more work")
    assert change(matmuls(120), saved(matmuls(100)), *[failed] * 40).verdict == "more"


def test_a_count_that_has_varied_gets_no_verdict():
    history = [saved(matmuls(1)), saved(matmuls(3, repeatable=False)), saved(matmuls(1))]
    assert change(matmuls(2), *history).verdict is None


def test_added_work_that_passed_is_the_new_baseline():
    excused = saved(matmuls(120), work_verdict="more", change=Change(0, -0.01, 0.01, 0.05, 1.0, 1))
    assert change(matmuls(120), saved(matmuls(100)), excused).verdict == "same"


@pytest.mark.parametrize(
    ("now", "before", "said"),
    [
        (matmuls(2, repeatable=False), saved(matmuls(1)), "differs between calls"),
        (matmuls(2), saved(matmuls(1, repeatable=False)), "in the baseline"),
        (matmuls(2, complete=False, missing=("the FLOPs of SVD",)), saved(matmuls(1)), "the FLOPs of SVD"),
        (matmuls(2), saved(matmuls(1), replace(RUN, versions={"MLX": "0.31.0"})), "another MLX"),
        (
            matmuls(2),
            saved(matmuls(1), replace(RUN, hardware=replace(RUN.hardware, backend="cuda"))),
            "another MLX",
        ),
    ],
)
def test_counts_that_cannot_be_compared_get_no_verdict(now, before, said):
    found = change(now, before)
    assert found.verdict is None
    assert said in describe_reason(found)


@pytest.mark.parametrize(("high", "fails"), [(0.04, False), (0.06, True), (0.9, True)])
def test_more_work_fails_unless_the_timing_rules_out_a_slowdown(high, fails):
    time = TimeChange(1.0, 1.0, "median", Interval(0.0, -high, high), 0.05, 1)
    verdict = Verdict(time, work=change(matmuls(2), saved(matmuls(1))))
    stored = replace(RUN, results=(Result("test", 1.0, change=to_change(time), **work_fields(verdict)),))
    assert bool(regressions(stored.results[0])) is fails
    # Either way, reports give the reason once.
    (said,) = [one.message for one in findings.problems(stored)] + [
        t for _, t in findings.work_changes(stored)
    ]
    assert "1 more Matmul" in said
    assert bool(findings.problems(stored)) is fails


def test_the_reason():
    assert "the machine, MLX or Python" in describe_reason(change(matmuls(4), saved(matmuls(4))))
    assert describe_reason(change(matmuls(6), saved(matmuls(4)))) == (
        "2 more Matmul (+190.7 MiB); 1.50 times the bytes; 1.50 times the FLOPs"
    )


def with_operations(work, **added):
    totals = [
        sum(column) for column in zip((work.operations, work.flops, work.bytes), *added.values(), strict=True)
    ]
    by_operation = work.by_operation | {name: OperationWork(*figures) for name, figures in added.items()}
    return replace(work, operations=totals[0], flops=totals[1], bytes=totals[2], by_operation=by_operation)


def test_the_reason_names_only_what_costs_and_never_contradicts_itself():
    before = with_operations(matmuls(1), Select=(10, 0, 2**20))
    after = with_operations(matmuls(1), Select=(6, 0, 2**25), Broadcast=(50, 0, 0))
    assert describe_reason(change(after, saved(before))) == (
        "Select moves 32 MiB in 6 calls, was 1 MiB in 10; 1.32 times the bytes"
    )
    only_views = with_operations(before, Broadcast=(50, 0, 0), Reshape=(10, 0, 0))
    assert describe_reason(change(only_views, saved(before))).startswith("60 more views")


def without(work, *figures):
    unknown = frozenset(figures)
    return replace(work, complete=False, unknown=unknown, missing=("the function uses a custom kernel",))


@pytest.mark.parametrize(
    ("unknown", "compared"),
    [(("flops",), "operations, waits and bytes"), (("flops", "bytes"), "operations and waits")],
)
@pytest.mark.parametrize("side", ["both", "now", "baseline"])
def test_the_figures_that_both_sides_have_are_compared(unknown, compared, side):
    def judged(count):
        # What a count says of an unknown figure is a part of it, and must not matter.
        now, before = matmuls(count), matmuls(1000)
        now = now if side == "baseline" else replace(without(now, *unknown), flops=0)
        before = before if side == "now" else replace(without(before, *unknown), flops=7)
        return change(now, saved(before))

    assert [judged(count).verdict for count in (900, 1000, 1100)] == ["less", "same", "more"]
    reason = describe_reason(judged(1100))
    assert f"only {compared} were compared" in reason
    assert "unknown, because the function uses a custom kernel" in reason
    assert "times the FLOPs" not in reason


@pytest.mark.parametrize("timed", [True, False])
def test_300_runs_that_are_each_a_little_dearer_fail_even_if_old_files_are_deleted(timed):
    series, verdicts = Series(saved=0), []
    for number in range(300):
        growth = 1.0015**number
        verdicts.append(series.step(save=True, timed=timed, work=matmuls(round(10**4 * growth))).work_verdict)
        if verdicts[-1] == "more":
            break
        del series.past[:-3]
    assert verdicts == ["new", *["same"] * 32, "more"]  # 1.0015 ** 33 is the first over 1.05


@pytest.mark.parametrize("earlier", [{"method": 2}, {"method": 1}, {"rules": 1}])
def test_an_older_way_to_count_fails_nothing_and_is_then_replaced(earlier):
    series, strict = Series(saved=0), {"timed": False, "fail_on": ["new", "inconclusive"], "save": True}
    old = matmuls(10, rules=earlier.get("rules", 2))
    for _ in range(12):
        series.step(save=True, work=old, method=earlier.get("method", METHOD))
    first, second, third = (series.step(work=matmuls(count, rules=2), **strict) for count in (20, 20, 22))
    assert (first.work_verdict, first.outcome) == (None, "passed")
    assert "version of pytest-mlx" in first.work_reason
    assert (second.work_verdict, third.work_verdict) == ("same", "more")


def test_the_shares_of_the_cost_are_whole():
    shares = cost_shares(matmuls(3, waits=100), weights_for("gpu", RUN))
    assert list(shares) == [None, "Matmul"]
    assert sum(shares.values()) == pytest.approx(1)


def test_a_count_is_stored_whole_and_checked(tmp_path):
    run, path = replace(RUN, results=(saved(matmuls(3)).result,)), tmp_path / "run.json"
    path.write_text(dump_run(run))
    assert read_run(path).results == run.results
    path.write_text(dump_run(run).replace('"Matmul": [3, ', '"Matmul": ['))
    with pytest.raises(BadFileError, match="by_operation"):
        read_run(path)
    path.write_text(dump_run(run).replace('"waits": 0', '"waits": -1'))
    with pytest.raises(BadFileError, match="count that is out of range"):
        read_run(path)
