"""The verdict on counted work against the history, and its wording."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.counting.work import METAL, OperationWork, Work
from pytest_mlx.files import BadFileError
from pytest_mlx.judge.work import cost_shares, weights_for
from pytest_mlx.results.records import METHOD
from pytest_mlx.results.result_file import dump_run, read_run
from tests.judge.series import MAC, Series, matmuls, result, run


def judged(work, *earlier, **fields):
    series = Series(saved=0)
    for one in earlier:
        series.step(save=True, timed=False, work=one)
    return series.step(timed=False, work=work, **fields)


@pytest.mark.parametrize(("count", "verdict"), [(90, "less"), (100, "same"), (104, "same"), (110, "more")])
def test_one_saved_run_is_enough(count, verdict):
    assert judged(matmuls(count), matmuls(100)).work_verdict == verdict


@pytest.mark.parametrize(
    ("grown", "weights", "verdict"),
    [
        ({"flops": 10**9}, METAL, "unknown"),
        ({"bytes": 12 * 10**7}, METAL, "unknown"),
        ({"bytes": 104 * 10**6}, METAL, "same"),
        ({"flops": 10**9}, METAL._replace(name="M3 Max"), "same"),  # an estimate is at full size
    ],
)
def test_growth_that_a_small_model_s_fixed_costs_hide_is_not_the_same(grown, weights, verdict):
    loop = Work(20_000, flops=3 * 10**7, bytes=10**8, waits=400, rules=matmuls(1).rules, weights=weights)
    found = judged(replace(loop, **grown), loop)
    assert found.work_verdict == verdict
    assert any(one.why == "small" for one in found.findings) == (verdict == "unknown")
    assert not any(one.fails for one in found.findings)


def test_runs_without_a_count_are_no_baseline():
    assert judged(matmuls(1)).work_verdict == judged(matmuls(1), None).work_verdict == "new"


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.integers(0, 4), max_size=25))
def test_small_steps_cannot_add_up(steps):
    series, count = Series(1, timed=False, work=matmuls(100)), 100
    for step in steps:
        count += step
        found = series.step(save=True, timed=False, work=matmuls(count))
        assert found.work_verdict == ("more" if count > 105 else "same")


def test_added_work_that_failed_never_becomes_the_baseline():
    assert judged(matmuls(120), matmuls(100), *[matmuls(120)] * 40).work_verdict == "more"


def test_added_work_that_passed_on_its_timing_is_the_new_baseline():
    series = Series(12, work=matmuls(100))
    excused = series.step(0.99, save=True, work=matmuls(120))
    assert (excused.work_verdict, excused.outcome) == ("more", "passed")
    assert series.step(timed=False, work=matmuls(120)).work_verdict == "same"


def test_the_reason():
    slower = Series(5, work=matmuls(4)).step(2, work=matmuls(4))
    assert "the machine, MLX or Python" in slower.work_reason
    assert judged(matmuls(6), matmuls(4)).work_reason == (
        "2 more Matmul (+190.7 MiB); 1.50 times the FLOPs; 1.50 times the bytes"
    )


def with_operations(work, **added):
    totals = [
        sum(column) for column in zip((work.operations, work.flops, work.bytes), *added.values(), strict=True)
    ]
    by_operation = work.by_operation | {name: OperationWork(*figures) for name, figures in added.items()}
    return replace(work, operations=totals[0], flops=totals[1], bytes=totals[2], by_operation=by_operation)


@pytest.mark.parametrize(("views", "verdict"), [(1, "same"), (100, "more")])
def test_a_view_costs_only_its_python(views, verdict):
    tiny = with_operations(matmuls(0), Multiply=(1, 64, 768))
    viewed = replace(with_operations(tiny, Slice=(views, 0, 0)), terms={"views": views, "idle": views})
    assert judged(viewed, tiny).work_verdict == verdict


def test_a_count_for_another_device_is_no_baseline():
    as_metal = replace(matmuls(200), weights=METAL)
    assert judged(as_metal, matmuls(100)).work_verdict == judged(matmuls(100), as_metal).work_verdict == "new"
    assert judged(as_metal, replace(matmuls(100), weights=METAL), matmuls(200)).work_verdict == "more"


def test_views_do_not_excuse_the_work_that_comes_with_them():
    tiny = with_operations(matmuls(0), Multiply=(1, 64, 768))
    assert judged(with_operations(tiny, Slice=(9, 0, 0), Add=(3, 64, 768)), tiny).work_verdict == "more"


def test_the_reason_names_only_what_costs():
    before = with_operations(matmuls(1), Select=(10, 0, 2**20))
    after = with_operations(matmuls(1), Select=(6, 0, 2**25), Broadcast=(50, 0, 0))
    assert judged(after, before).work_reason == "4 fewer Select (+31 MiB); 1.32 times the bytes"
    only_views = with_operations(before, Broadcast=(90, 0, 0), Reshape=(10, 0, 0))
    assert judged(only_views, before).work_reason.startswith("100 more views")


@pytest.mark.parametrize(
    ("now", "verdict", "outcome"),
    [
        ({"workload": {"argument 0": "float32[8]", "bytes": "32"}, "code": "a"}, "more", "failed"),
        ({"workload": {"argument 0": "float16[8]"}, "code": "b"}, "more", "failed"),
        ({"workload": {"argument 0": "float32[8]"}, "code": "b"}, "new", "passed"),
        ({"workload": {"argument 0": "float16[8]", "workload size": "9"}, "code": "a"}, "new", "passed"),
    ],
    ids=["by the library", "edited", "edited, with other arguments", "declared"],
)
def test_other_arguments_are_compared_while_the_benchmarks_own_code_is_the_same(now, verdict, outcome):
    series = Series(1, timed=False, work=matmuls(1), workload={"argument 0": "float16[8]"}, code="a")
    found = series.step(timed=False, work=matmuls(257), **now)
    assert (found.work_verdict, found.outcome) == (verdict, outcome)
    assert any(one.metric == "gate" for one in found.findings) == (verdict == "new")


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


@pytest.mark.parametrize(
    ("earlier", "verdict"),
    [({"method": 3}, "new"), ({"rules": 1}, "unknown"), ({"mlx": "0.31.0"}, "unknown")],
)
def test_another_way_to_count_fails_nothing_and_is_then_replaced(earlier, verdict):
    series, strict = Series(saved=0), {"timed": False, "fail_on": ["new", "inconclusive"], "save": True}
    old = matmuls(10, rules=earlier.get("rules", 2))
    for _ in range(12):
        series.step(
            save=True, work=old, method=earlier.get("method", METHOD), mlx=earlier.get("mlx", "0.32.5")
        )
    first, second, third = (series.step(work=matmuls(count, rules=2), **strict) for count in (20, 20, 22))
    assert (first.work_verdict, first.outcome) == (verdict, "passed")
    assert (second.work_verdict, third.work_verdict) == ("same", "more")


def test_the_shares_of_the_cost_are_whole():
    shares = cost_shares(matmuls(3, waits=100), weights_for("gpu", MAC))
    assert list(shares) == [None, "Matmul"]
    assert sum(shares.values()) == pytest.approx(1)


def test_a_count_is_stored_whole_and_checked(tmp_path):
    saved, path = run(0, result(work=matmuls(3, later=matmuls(4)))), tmp_path / "run.json"
    path.write_text(dump_run(saved))
    assert read_run(path).results == saved.results
    assert read_run(path).results[0].work.later == matmuls(4)
    path.write_text(dump_run(saved).replace('"Matmul": [3, ', '"Matmul": ['))
    with pytest.raises(BadFileError, match="by_operation"):
        read_run(path)
    path.write_text(dump_run(saved).replace('"waits": 0', '"waits": -1'))
    with pytest.raises(BadFileError, match="count that is out of range"):
        read_run(path)
