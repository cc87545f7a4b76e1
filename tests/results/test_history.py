import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.files import BadFileError, write_atomically
from pytest_mlx.judge.baseline import find_baseline
from pytest_mlx.machine import ESTIMATED, machine_key
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.results import history as history_module
from pytest_mlx.results.history import file_name, open_history
from pytest_mlx.results.measurement import Measurement, same_benchmark
from pytest_mlx.results.result_file import dump_run, read_run
from pytest_mlx.results.sources import load_runs
from tests.judge.series import GUEST, ID, MAC, Series, result, run

RELEASED = Path(__file__).parents[1] / "data" / "history-format-1"


def store(folder, *runs):
    for one in runs:
        write_atomically(folder / file_name(one), dump_run(one))


def past_of(folder, like, warn=pytest.fail, hardware=MAC):
    found = open_history(folder, run(-1, hardware=hardware), warn).past(like.id)
    return [past for past in found if same_benchmark(past.result, like)]


def times(folder, warnings=None, like=None):
    warn = pytest.fail if warnings is None else warnings.append
    return [past.result.seconds for past in past_of(folder, like or result(), warn)]


def test_a_run_survives_the_round_trip(tmp_path):
    original = run(1, replace(Series().step(2), id='é "x"\n\ud800', samples=(0.5, 2.0)), vanished=("gone",))
    write_atomically(tmp_path / "run.json", dump_run(original))
    assert read_run(tmp_path / "run.json") == original


@pytest.mark.parametrize(
    "change",
    [
        {"chip_name": "M3 Pro"},
        {"gpu_cores": 30},
        {"model": "Mac15,10"},
        {"cpu_cores": 14},
        {"total_memory_gb": 48},
        {"backend": "cpu"},
        {"virtual": True},
    ],
)
def test_another_machine_is_not_a_baseline(tmp_path, change):
    store(tmp_path, run(1, result(), hardware=replace(MAC, **change)))
    assert times(tmp_path) == []


def test_versions_and_a_few_pages_of_memory_do_not_make_another_machine():
    assert machine_key(replace(MAC, mlx_version="9", os_version="27", total_memory_gb=63.99)) == machine_key(
        MAC
    )


def test_another_device_or_workload_starts_anew(tmp_path):
    store(
        tmp_path,
        run(1, result(1)),
        run(2, result(2, device="cpu")),
        run(3, result(3, workload={"bytes": "8"})),
    )
    assert times(tmp_path) == [1]
    assert times(tmp_path, like=result(workload={"bytes": "8"})) == [3]


def test_folders_merge_by_copying_whatever_the_names(tmp_path):
    store(tmp_path, run(1, result(1)), run(4, result(4)))
    store(tmp_path / "from another runner", run(2, result(2)), run(4, result(4)))
    (tmp_path / "renamed.json").write_text(dump_run(run(3, result(3))))
    resaved = json.dumps(json.loads(dump_run(run(5, result(5)))), indent=2, sort_keys=True).replace(
        "\n", "\r\n"
    )
    (tmp_path / "edited.JSON").write_bytes(resaved.encode("utf-8-sig"))
    assert times(tmp_path) == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("own_name", [True, False])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "", "is empty"),
        (lambda text: '{"name": "package"}', "not a result file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer than this release"),
        (lambda text: text.replace('"seconds": 2', '"seconds": 0'), "zero, negative"),
        (lambda text: text.replace('"seconds": 2', '"seconds": NaN'), "finite number"),
        (lambda text: text.replace('"id"', '"di"'), 'no "id"'),
    ],
)
def test_a_bad_file_is_named_skipped_and_left(tmp_path, damage, cause, own_name):
    store(tmp_path, run(1, result(1)))
    bad = run(2, result(2))
    path = tmp_path / (file_name(bad) if own_name else "stray.json")
    path.write_text(damage(dump_run(bad)))
    warnings = []
    assert times(tmp_path, warnings) == [1]
    [warning] = warnings
    assert path.name in warning
    assert cause in warning
    assert path.read_text() == damage(dump_run(bad))


def test_a_huge_file_and_a_pipe_are_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(65 * 2**20)
    os.mkfifo(tmp_path / "pipe.json")
    warnings = []
    assert times(tmp_path, warnings) == []
    assert ["limit of 64 MiB" in warnings[0], "not a regular file" in warnings[1]] == [True, True]


def test_a_long_history_is_barely_read(tmp_path, monkeypatch):
    for index in range(1000):
        one = run(index, result(), hardware=replace(MAC, virtual=bool(index % 2)))
        (tmp_path / file_name(one)).write_text(dump_run(one))
    opened, read = [], history_module.read_stored
    monkeypatch.setattr(history_module, "read_stored", lambda *given: opened.append(1) or read(*given))
    history = open_history(tmp_path, run(-1), pytest.fail)
    now = Measurement(ID, 0.05, "gpu", samples=(1,))
    assert len(find_baseline(history.past(ID), [], now, run(-1)).timed) == len(opened) == 30
    assert not find_baseline(history.past("new"), [], now, run(-1)).timed
    assert len(opened) == history_module.MAX_ABSENT_RUNS


def test_eight_writers_in_the_same_instant_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seconds: store(tmp_path / "new", run(1, result(seconds))), range(1, 9)))
    assert sorted(times(tmp_path / "new")) == list(range(1, 9))


def test_a_full_disk_leaves_the_old_content(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "run.json", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.json": "old"}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), JSON)
def test_any_value_in_any_field_is_refused_or_can_be_written_again(tmp_path_factory, data, value):
    path = tmp_path_factory.getbasetemp() / "generated-run.json"
    document = json.loads(dump_run(run(1, Series().step())))
    section = data.draw(st.sampled_from([document, document["hardware"], document["results"][0]]))
    section[data.draw(st.sampled_from(sorted(section)))] = value
    path.write_text(json.dumps(document))
    try:
        decoded = read_run(path)
    except BadFileError:
        return
    path.write_text(dump_run(decoded))
    assert read_run(path) == decoded
    assert render_markdown([decoded]).startswith("## MLX on")


def holds(new, old):
    return all(holds(new[key], one) for key, one in old.items()) if isinstance(old, dict) else new == old


def test_files_of_format_1_open_whole():
    """These files were written by a release: never edit them."""
    [path] = RELEASED.glob("*.json")
    stored, opened = json.loads(path.read_text()), read_run(path)
    again = json.loads(dump_run(opened))
    for old, new in [
        (stored["hardware"], again["hardware"]),
        *zip(stored["results"], again["results"], strict=True),
    ]:
        assert holds(new, old)
    assert all(again[key] == stored[key] for key in stored.keys() - {"hardware", "results"})
    history = open_history(RELEASED, run(-1, hardware=opened.hardware), pytest.fail)
    assert [past.result for past in past_of(RELEASED, opened.results[0], hardware=opened.hardware)] == [
        opened.results[0]
    ]
    assert [one.covers(opened.results[0].id) for one in history.acceptances] == [True]


@pytest.mark.parametrize(("hardware", "found"), [(GUEST, [1]), (MAC, [2, 1])])
def test_macos_major_versions_are_two_machines_only_when_virtual(tmp_path, hardware, found):
    old, new, now = (replace(hardware, os_version=one) for one in ("15.6", "26.1", "15.7.1"))
    store(tmp_path, run(1, result(1), hardware=old), run(2, result(2), hardware=new))
    assert [past.result.seconds for past in past_of(tmp_path, result(), hardware=now)] == found


@pytest.mark.parametrize("renamed", [False, True])
def test_a_run_dated_in_the_future_is_named_and_is_not_the_latest(tmp_path, renamed):
    store(tmp_path, run(1, result(1)), run(2, result(2)))
    future = run(10**6, result(9))
    (tmp_path / ("later.json" if renamed else file_name(future))).write_text(dump_run(future))
    warnings = []
    assert times(tmp_path, warnings) == [2, 1, 9]
    assert [one.results[0].seconds for one in load_runs([tmp_path], warnings.append)] == [9, 1, 2]
    assert ["dated in the future" in one for one in warnings] == [True, True]


def test_a_run_is_not_in_its_own_history(tmp_path):
    store(tmp_path, run(-1, result(5)), run(1, result(1)))
    assert times(tmp_path) == [1]


def test_trends_keep_only_each_benchmarks_latest_result_whole(tmp_path):
    first, other, last = (result(n, id=name, samples=(n,)) for n, name in enumerate("aba", 1))
    store(tmp_path, run(1, first, other), run(2, last))
    old, new = load_runs([tmp_path], pytest.fail)
    assert (old.results[1], new.results[0]) == (other, last)
    assert old.results[0] == replace(first, samples=())


def test_estimates_are_a_baseline_for_estimates_only(tmp_path):
    estimated = replace(MAC, model=ESTIMATED, simulated=True)
    store(tmp_path, run(1, result(1)), run(2, result(None), hardware=estimated))
    assert times(tmp_path) == [1]
    assert [past.run.commit for past in past_of(tmp_path, result(), hardware=estimated)] == ["c0002"]
