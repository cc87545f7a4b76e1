"""The judge on two sides' measurements, as tables."""

from dataclasses import replace

import pytest

from pytest_mlx.judge.pairs import compare_pairs
from pytest_mlx.judge.verdicts import Policy, differences, judge
from pytest_mlx.judge.work import weights_for
from pytest_mlx.measure.memory_use import MemoryUse
from pytest_mlx.report.summary import summarize
from pytest_mlx.report.wording import worded
from pytest_mlx.results.measurement import Measurement, to_results
from tests.judge.series import MAC, matmuls, run

MIB = 2**20
MEMORY = MemoryUse(MIB, retained_bytes=MIB, total_bytes=10 * MIB, input_bytes=9 * MIB)
USUAL = Measurement("test", 0.05, "gpu", code="a", work=matmuls(100), memory=MEMORY)


def without(count, *figures):
    return matmuls(count, complete=False, unknown=frozenset(figures), missing=("it uses a custom kernel",))


def growing(*counts):
    return matmuls(counts[0], repeatable=False, later=matmuls(counts[1]))


def memory(**figures):
    return {"memory": replace(MEMORY, **figures)}


def timed(*seconds, **fields):
    return [{"samples": (one, one), **fields} for one in seconds]


def results(now, base, **policy):
    """Each side is a dict of what differs from USUAL, or a list of those, one for each process."""
    now, base = (
        [replace(USUAL, **one) for one in (side if isinstance(side, list) else [side])]
        for side in (now, base)
    )
    findings = judge(now, base, Policy(weights_for("gpu", MAC), compare_pairs, **policy))
    return [worded(row) for row in to_results(now[0], findings)]


def news(now, base, **policy):
    found = [one for row in results(now, base, **policy) for one in row.findings if one.status != "same"]
    return {f"{one.metric} {one.status}{' fails' * one.fails}" for one in found}


CASES = {
    "nothing": ({}, {}, set()),
    "more work": ({"work": matmuls(110)}, {}, {"work more fails"}),
    "less work": ({"work": matmuls(90)}, {}, {"work less"}),
    "smaller arguments": (
        {"work": matmuls(9), "workload": {"argument 0": "x"}},
        {},
        {"work less", "gate arguments"},
    ),
    "other arguments": (
        {"work": matmuls(110), "workload": {"argument 0": "x"}},
        {},
        {"work more fails", "note arguments"},
    ),
    "a cache that grows alike": ({"work": growing(100, 120)}, {"work": growing(100, 120)}, set()),
    "a cache that grows faster": (
        {"work": growing(100, 150)},
        {"work": growing(100, 120)},
        {"work more fails"},
    ),
    "work that begins to vary": ({"work": growing(100, 150)}, {}, {"work more fails"}),
    "a lost count": ({"work": without(1, "operations", "flops", "bytes")}, {}, {"work unknown fails"}),
    "lost FLOPs": ({"work": without(100, "flops")}, {}, {"work unknown fails"}),
    "regained FLOPs": ({}, {"work": without(100, "flops")}, set()),
    "no count on either side": (
        *[{"work": without(1, "operations", "flops", "bytes")}] * 2,
        {"work unknown"},
    ),
    "as many operations, of unknown size": (
        *[{"work": without(100, "flops", "bytes")}] * 2,
        {"work unknown"},
    ),
    "more of them": (
        {"work": without(200, "flops", "bytes")},
        {"work": without(100, "flops", "bytes")},
        {"work more fails"},
    ),
    "more FLOPs beside a custom kernel": (
        {"work": replace(without(100, "flops"), flops=10**13)},
        {"work": without(100, "flops")},
        {"work more fails"},
    ),
    "counts that overlap": ([{"work": matmuls(200)}, {}], [{}, {}], {"work unknown"}),
    "counts that vary above the base's": (
        [{"work": matmuls(200)}, {"work": matmuls(300)}],
        [{}, {}],
        {"work more fails"},
    ),
    "another MLX": (
        {"work": matmuls(200), "versions": {"MLX": "2"}},
        {"versions": {"MLX": "1"}},
        {"work unknown", "versions changed"},
    ),
    "wider weights": (memory(total_bytes=20 * MIB), {}, {"total_memory larger fails"}),
    "weights that an earlier test had loaded": (
        memory(total_bytes=20 * MIB),
        memory(leftover_bytes=10 * MIB),
        {"total_memory unknown"},
    ),
    "more than that test had left": (
        memory(total_bytes=30 * MIB),
        memory(leftover_bytes=10 * MIB),
        {"total_memory larger fails"},
    ),
    "wider weights beside leftovers": (
        memory(total_bytes=20 * MIB, leftover_bytes=99 * MIB),
        memory(leftover_bytes=99 * MIB),
        {"total_memory larger fails"},
    ),
    "a view of the weights": (memory(input_bytes=18 * MIB), {}, set()),
    "a page more": (memory(peak_bytes=MIB + 2**16), {}, set()),
    "a new leak": (memory(growth_bytes=4), {}, {"leak larger fails"}),
    "an old leak": (memory(growth_bytes=MIB), memory(growth_bytes=MIB), set()),
    "peaks that overlap": ([memory(peak_bytes=2 * MIB), {}], [{}, {}], {"peak_memory unknown"}),
    "a wider tolerance": (
        {"work": matmuls(110), "tolerance": 100},
        {},
        {"work more fails", "gate tolerance"},
    ),
    "a narrower tolerance": ({"work": matmuls(103), "tolerance": 0.01}, {}, {"work more fails"}),
    "an edit that shrinks it": ({"work": matmuls(10), "code": "b"}, {}, {"work less", "gate shrunk"}),
    "a setting": ({"conditions": {"MLX_MAX_MB_PER_BUFFER": "1"}}, {}, {"conditions changed"}),
    "a dearer first call": ({"first_work": matmuls(900)}, {"first_work": matmuls(300)}, {"first_work more"}),
    "a slower first call": ({"first_call_seconds": 3}, {"first_call_seconds": 0.1}, {"first_time slower"}),
    "slower": (timed(1.2, 1.2, 1.21, 1.2), timed(1, 1, 1, 1), {"time slower fails"}),
    "noisy": (timed(1.5, 0.7, 1.3, 0.8), timed(1, 1, 1, 1), {"time inconclusive"}),
    "more work that costs no time": (
        timed(1, 1, 1.001, 1, work=matmuls(200)),
        timed(1, 1, 1, 1),
        {"work more"},
    ),
    "more work that may": (
        timed(1.5, 0.7, 1.3, 0.8, work=matmuls(200)),
        timed(1, 1, 1, 1),
        {"time inconclusive", "work more fails"},
    ),
    "a slower rate": (
        timed(1, 1, 1, 1, rates={"decode": (2, 2), "added": (1, 1)}),
        timed(1, 1, 1, 1, rates={"decode": (1, 1)}),
        {"rate slower fails", "rate new"},
    ),
}


@pytest.mark.parametrize(("now", "base", "expected"), CASES.values(), ids=CASES)
def test_the_findings(now, base, expected):
    assert news(now, base) == expected


@pytest.mark.parametrize(("now", "base", "expected"), CASES.values(), ids=CASES)
def test_the_keys_and_the_summary_agree_with_the_findings(now, base, expected):
    rows = results(now, base)
    fails = any(words.endswith("fails") for words in expected)
    assert any(row.failure for row in rows) == any(row.is_regression for row in rows) == fails
    needs_a_look = fails or any("unknown" in words or "gate" in words for words in expected)
    assert bool(summarize(run(0, *rows)).alerts) == needs_a_look


def test_code_that_both_sides_share_is_never_the_same():
    (row,) = results(timed(1, 1, 1, 1), timed(1, 1, 1, 1, shared_code=("perf/model.py",)))
    assert (row.verdict, row.work_verdict, row.memory_verdict, row.failure) == ("unknown",) * 3 + (None,)
    assert row.reason == "not compared: both sides ran the same code, the change's version of perf/model.py"
    assert "work more fails" in news({"work": matmuls(200)}, {"shared_code": ("perf/model.py",)})


@pytest.mark.parametrize(
    ("now", "base", "fail_on", "expected"),
    [
        ({}, [], "new", "work new fails"),
        (timed(1), [], "new", "time new fails"),
        (timed(1.5, 0.7, 1.3, 0.8), timed(1, 1, 1, 1), "inconclusive", "time inconclusive fails"),
        ({}, {"shared_code": ("test_it.py",)}, "inconclusive", "work unknown fails"),
    ],
)
def test_fail_on_fails_the_main_verdict_alone(now, base, fail_on, expected):
    assert {words for words in news(now, base, fail_on=[fail_on]) if "fails" in words} == {expected}


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"MLX_X": "1"}, ("MLX_X unset -> 1",)),
        ({"MLX_X": "private"}, {"MLX_X": "set", "MLX_Y": "set"}, ("MLX_Y unset -> set",)),
        ({"power": "ac", "load": "0.1"}, {"power": "battery", "load": "0.4"}, ("power ac -> battery",)),
        ({"GPU load": "2%"}, {"GPU load": "40%", "load": "9"}, ("GPU load 2% -> 40%",)),
    ],
)
def test_only_known_changes_of_conditions_are_named(before, after, named):
    assert differences(replace(USUAL, conditions=before), replace(USUAL, conditions=after)) == {
        "conditions": named
    }
