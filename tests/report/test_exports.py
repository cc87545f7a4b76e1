import csv
import io
import json
from dataclasses import replace

import pytest

from pytest_mlx.counting.work import Work
from pytest_mlx.report import exports


def test_github_action_benchmark_rates(run):
    entries = json.loads(exports.github_action_benchmark(run, run.results, "rate"))
    assert entries[1] == {
        "name": "suite::test_bandwidth[triad]",
        "unit": "GB/s",
        "value": 352.0,
        "range": "± 1.76",
        "extra": "M3 Max, 40 GPU cores, 128 GiB, 400 GB/s, metal",
    }
    assert {entry["unit"] for entry in entries} == {"GB/s", "GFLOP/s"}
    assert not any("steady" in entry["name"] or None in entry.values() for entry in entries)


def test_github_action_benchmark_times_cover_every_result(run):
    entries = json.loads(exports.github_action_benchmark(run, run.results, "time"))
    assert [(one["unit"], one["value"]) for one in entries] == [
        ("ns", one.seconds * 1e9) for one in run.results
    ]


def test_an_empty_list_of_rates_is_refused(run):
    with pytest.raises(ValueError, match="no result has a rate"):
        exports.github_action_benchmark(run, run.results[-2:-1], "rate")


def test_bencher(run):
    benchmarks = json.loads(exports.bencher(run.results))
    assert benchmarks["tests/test_model.py::test_steady"] == {"latency": {"value": 2e6}}
    assert benchmarks["tests/test_model.py::test_slowed"] == {
        "latency": pytest.approx({"value": 3e6, "lower_value": 2.97e6, "upper_value": 3.03e6}),
        "bandwidth": {"value": 33.3},
        "gflops": {"value": 333.0},
    }


@pytest.mark.parametrize("repeatable", [True, False])
def test_only_a_count_that_repeats_is_exported(run, repeatable):
    result = replace(run.results[-1], work=Work(3, 40, 500, repeatable=repeatable))
    measures = json.loads(exports.bencher([result]))[result.id]
    (row,) = csv.DictReader(io.StringIO(exports.spreadsheet([replace(run, results=(result,))])))
    assert (measures.get("work-bytes"), row["work_bytes"]) == (
        ({"value": 500}, "500") if repeatable else (None, "")
    )


def test_bencher_names_fit_its_limit_and_stay_apart(run):
    results = [replace(run.results[0], id="速" * 400 + end) for end in "ab"]
    first, second = json.loads(exports.bencher(results))
    assert max(len(first.encode()), len(second.encode())) <= 1024


def test_names_stay_text(awkward_run):
    results = awkward_run.results
    names = [result.id for result in results]
    assert list(json.loads(exports.bencher(results))) == names
    assert [
        one["name"] for one in json.loads(exports.github_action_benchmark(awkward_run, results, "time"))
    ] == names
    rows = csv.DictReader(io.StringIO(exports.spreadsheet([awkward_run]), newline=""))
    assert [row["id"] for row in rows] == ["'=1+1" if name == "=1+1" else name for name in names]


@pytest.mark.parametrize("text", ["+1", "-1", "@SUM(A1)", " =1", "\tx", "\rx"])
def test_no_text_cell_is_a_formula_and_numbers_stay_numbers(run, text):
    slowed = run.results[-1]
    faster = replace(slowed, change=replace(slowed.change, estimate=-0.25))
    (row,) = csv.DictReader(
        io.StringIO(exports.spreadsheet([replace(run, branch=text, results=(faster,))]), newline="")
    )
    assert (row["branch"], row["change"], row["seconds"], row["efficiency"]) == (
        f"'{text}",
        "-0.25",
        "0.003",
        "",
    )
