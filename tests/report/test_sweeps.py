"""Sweeps in the terminal, Markdown and CSV."""

import csv
import io
from dataclasses import replace

from pytest_mlx.report import exports
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.report.sweeps import split_sweeps
from pytest_mlx.report.terminal import summary_lines
from pytest_mlx.results.records import Result


def lines(run, width=80, verbose=False):
    return [line for line, _ in summary_lines(run, width, verbose)]


def test_a_sweep_is_one_table_with_one_unit_and_a_ratio(sweep_run):
    title, *table = lines(sweep_run)[1:]
    assert title == "test_ops.py::test_add"
    assert [line.split() for line in table] == [
        ["size", "dtype", "median", "(us)", "ratio", "GB/s"],
        ["4096", "float16", "2,048", "16.0x", "2.00"],
        ["256", "float16", "128.0", "1.00x", "2.00"],
        ["4096", "float32", "4,096", "32.0x", "1.00"],
        ["256", "float32", "256.0", "2.00x", "1.00"],
    ]
    assert "| `4096` | `float32` | 4,096 | 32.0x | 1.00 |" in render_markdown([sweep_run])


def test_the_plot_has_a_line_for_each_other_value(sweep_run):
    _, (sweep,) = split_sweeps(sweep_run.results)
    parameter, found = sweep.scaling()
    assert parameter == "size"
    assert {name: [point[0] for point in points] for name, points in found.items()} == {
        "float16": [256, 4096],
        "float32": [256, 4096],
    }


def test_a_group_spans_tests_and_a_wrong_result_is_no_yardstick():
    results = [
        Result("t.py::test_old", 4.0, group="norm"),
        Result("t.py::test_new", 2.0, group="norm"),
        Result("t.py::test_wrong", 1.0, outcome="failed", group="norm"),
        Result("t.py::test_alone[1]", 1.0, test="t.py::test_alone", parameters={"n": "1"}),
    ]
    alone, (sweep,) = split_sweeps(results)
    assert alone == results[3:]
    assert sweep.parameters() == {"test": ["test_old", "test_new", "test_wrong"]}
    assert sweep.figures()["Ratio"] == ["2.00x", "1.00x", "0.50x"]
    assert sweep.scaling() is None


def test_cases_that_read_alike_go_by_their_ids():
    results = [Result(f"t.py::t[{n}]", 1.0, test="t.py::t", parameters={"x": "nan"}) for n in "ab"]
    assert split_sweeps(results)[1][0].parameters() == {"id": ["[a]", "[b]"]}


def test_csv_has_a_column_for_each_parameter(sweep_run, run):
    rows = list(csv.DictReader(io.StringIO(exports.spreadsheet([sweep_run, run]), newline="")))
    cells = [(row["test"], row["param_size"], row["param_dtype"]) for row in rows]
    assert (cells[0], cells[-1]) == (("test_ops.py::test_add", "4096", "float16"), ("", "", ""))
    odd = replace(run, results=(replace(run.results[0], parameters={"axis": "-1", "op": "-1+A1"}),))
    assert exports.spreadsheet([odd]).endswith(",-1,'-1+A1\r\n")


def test_a_benchmark_takes_one_line_unless_verbose(run):
    names = [f"t.py::test_{start}_{'x' * 60}_{end}" for start, end in ("a1", "b1", "c2")]
    run = replace(run, results=tuple(replace(run.results[-1], id=name) for name in names))
    a, b, c = lines(run)[3:6]
    assert ("test_a_" in a, "test_b_" in b) == (True, True)  # shortened, they would read alike
    assert (c.split()[0][:3], c.split()[0][-2:], len(c)) == ("...", "_2", 80)
    assert "test_c_" in lines(run, width=200)[5]
    assert "spread 1.0%" in lines(run, verbose=True)[4]


def test_a_rate_above_the_peak_points_to_cold(run):
    cached = replace(run.results[-1], peak_bandwidth_gbs=22.2)
    assert "cold=True" in render_markdown([replace(run, results=(cached,))])
    for other in (replace(cached, workload={"cold": "True"}), replace(cached, peak_bandwidth_gbs=40.0)):
        assert "cold=True" not in render_markdown([replace(run, results=(other,))])
