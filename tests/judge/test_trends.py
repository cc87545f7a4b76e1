"""A trend names the commit that the evidence points at, however noisy its times."""

import random
from dataclasses import replace

import pytest

from pytest_mlx.counting.work import LineWork, OperationWork, Work
from pytest_mlx.judge.trends import build_trends
from pytest_mlx.report.step_text import describe_step
from pytest_mlx.results.records import Against, Cause, Change
from pytest_mlx.results.result_file import dump_run
from pytest_mlx.results.sources import load_runs
from tests.judge.series import result, run


def products(count):
    matmul = OperationWork(count, count * 10**12, count * 10**8)
    return Work(count, matmul.flops, matmul.bytes, by_operation={"Matmul": matmul}, repeatable=True)


def paired(base, estimate, verdict, **fields):
    change = Change(estimate, estimate - 0.02, estimate + 0.02, 0.05, 1.0, 4)
    return result(1 + estimate, against=Against(f"c{base:04}"), change=change, verdict=verdict, **fields)


@pytest.fixture
def steps(tmp_path):
    """Go through a history folder, whose earlier runs are read only in part."""

    def describe(*runs):
        for number, saved in enumerate(runs):
            (tmp_path / f"{number}.json").write_text(dump_run(saved))
        (trend,) = build_trends(load_runs([tmp_path], pytest.fail))
        return [describe_step(trend, step).replace("2026-01-01, ", "") for step in trend.steps]

    return describe


def test_noise_neither_hides_nor_moves_a_step_in_work():
    for seed in range(200):
        noise = random.Random(seed)
        works = [1] * 7 + [2] * noise.randint(1, 4)
        results = [result(count * noise.choice([1, 1.1, 1.8]), work=products(count)) for count in works]
        (trend,) = build_trends([run(index, one) for index, one in enumerate(results)])
        first, *others = trend.steps
        assert (first.index, first.until, first.is_proven) == (7, "c0007", True)
        assert not any(step.is_proven for step in others)


def test_a_step_in_work_comes_before_one_that_only_times_show(steps):
    times, works = [1, 1, 2, 2, 2, 2, 3.7, 3.7, 3.7], [1, 1] + [2] * 7
    runs = [run(at, result(times[at], work=products(works[at]))) for at in range(9)]
    work, noise = steps(*runs)
    assert work.startswith("more work (+100%) at commits c0001..c0002: 1 more Matmul")
    assert (
        noise == "time +85.0% (times only, so it may be noise) at commits c0005..c0006: the work is the same"
    )


def test_an_old_step_names_its_line_as_it_stood_at_that_commit(steps):
    def counted(at, count):
        line = LineWork("step", "x = x @ x", count, count * 10**12, count * 10**8, kinds={"Matmul": count})
        return run(at, result(work=replace(products(count), by_line={f"model.py:{10 + at}": line})))

    (step,) = steps(*(counted(at, count) for at, count in enumerate([1, 1, 2, 2, 2])))
    assert "more work at model.py:12, in step: x = x @ x; 1 more Matmul" in step


def test_a_step_names_the_versions_and_a_new_workload_restarts(steps):
    runs = [run(at, result(1.5 if at >= 4 else 1), mlx="2" if at >= 4 else "1") for at in range(8)]
    assert steps(*runs, run(8, result(9, workload={"bytes": "1"}), mlx="2")) == [
        "restart at commits c0007..c0008: the workload changed",
        "time +50.0% (times only, so it may be noise) at commits c0003..c0004: MLX 1 -> 2",
    ]


def test_a_paired_verdict_is_a_step_from_its_own_base(steps):
    slower = paired(0, 0.1, "slower", causes=(Cause("python", "model.py", 3, "table", "1 ms more Python"),))
    runs = run(1, slower), run(2, paired(1, 0, "same")), run(5, paired(4, -0.2, "faster"))
    assert steps(*runs) == [
        "faster (-20.0%) at commits c0004..c0005",
        "slower (+10.0%) at commits c0000..c0001: 1 ms more Python at model.py:3, in table",
    ]


def test_commits_timed_against_one_base_step_only_where_they_part(steps):
    changes = [(0, "same"), (0.3, "slower"), (0.31, "slower"), (0.3, "slower"), (0, "same")]
    assert steps(*(run(at, paired(0, *change)) for at, change in enumerate(changes, 1))) == [
        "faster (-23.1%) at commits c0004..c0005",
        "slower (+30.0%) at commits c0001..c0002",
    ]


def test_added_work_is_laid_on_the_side_that_added_it(steps):
    main = run(1, result(work=products(1)))
    added = paired(1, 0.01, "same", work=products(2), work_verdict="more", work_change=1.0)
    (step,) = steps(main, replace(run(2, added), commit="c0001", dirty=True))
    assert step == "more work (+100%) at uncommitted changes to c0001"
    inherited = paired(3, 0, "same", work=products(2), work_verdict="same", work_change=0.0)
    assert "at commits c0001..c0003:" in steps(main, run(4, inherited))[0]


def test_runs_that_were_only_counted_have_steps_but_not_across_two_releases_of_mlx(steps):
    runs = [run(at, result(None, work=products(count))) for at, count in enumerate([2, 2, 1])]
    (step,) = steps(*runs, run(3, result(None, work=products(5)), mlx="1"))
    assert step.startswith("less work (-50.0%) at commits c0001..c0002: 1 fewer Matmul")
