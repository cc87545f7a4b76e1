import json

import pytest

from pytest_mlx.results.result_file import read_run


def imported(tmp_path, data=None, **fields):
    stats = {"median": 0.01, "iqr": 0.001, "rounds": 3, "iterations": 1, "data": data}
    document = {"machine_info": {}, "benchmarks": [{"fullname": "t.py::t[8-x0]", "stats": stats, **fields}]}
    (path := tmp_path / "theirs.json").write_text(json.dumps(document))
    (result,) = read_run(path).results
    return result


@pytest.mark.parametrize("data", [None, [0.5], [0.5, 0.5, "and so on"], "trimmed"])
def test_trimmed_samples_leave_the_statistics(tmp_path, data):
    result = imported(tmp_path, data)
    assert (result.seconds, result.spread, result.samples) == (0.01, pytest.approx(0.05), ())


def test_whole_samples_parameters_and_group_are_kept(tmp_path):
    result = imported(tmp_path, [0.009, 0.01, 0.011], params={"n": 8, "x": "a"}, param="8-x0", group="g")
    assert result.samples == (0.009, 0.01, 0.011)
    assert (result.test, result.parameters, result.group) == ("t.py::t", {"n": "8", "x": "a"}, "g")
