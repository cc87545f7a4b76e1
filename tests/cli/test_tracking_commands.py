import json
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_mlx.cli import main
from pytest_mlx.results.history import file_name
from pytest_mlx.results.records import Anchor, selects
from pytest_mlx.results.result_file import dump_run, read_acceptance
from tests.judge.series import GUEST, ID, MAC, result, run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def save(tmp_path):
    def write(one, folder=".mlx-bench"):
        path = tmp_path / folder / file_name(one)
        path.parent.mkdir(exist_ok=True)
        path.write_text(dump_run(one))
        return path

    return write


@pytest.mark.parametrize(
    ("new", "flags", "status", "text"),
    [
        (result(1.02), [], 0, "same"),
        (result(1.5), [], 1, "now 1.50 s; baseline 1.00 s"),
        (result(0.5), [], 0, "faster"),
        (result(1.15), [], 0, "only a change over 20% counts"),
        (result(1.15), ["--tolerance=10%"], 1, "slower"),
        (result(1.5), ["--tolerance=60"], 0, "same"),
        (result(1.5, tolerance=0.6), [], 1, "the baseline's 20% applies"),
        (result(1.5, acceptances=("one",)), [], 0, "it was accepted"),
        (result(2, control_seconds={"compute": 2}), [], 1, "slower"),
        (result(peak_memory_bytes=10**9), [], 1, "peak memory is larger"),
        (result(9, workload={"bytes": "9"}), [], 0, "workload was changed"),
        (result(9, id="renamed"), [], 0, f"vanished     {ID}"),
        (result(), ["--tolerance=0.05"], 2, "ambiguous"),
    ],
)
def test_compare(command, save, new, flags, status, text):
    found, output = command("compare", save(run(1, result())), save(run(2, new)), *flags)
    assert (found, text in output) == (status, True), output


def test_two_files_are_compared_with_each_other_and_not_with_an_anchor(command, save):
    same = result(2, samples=(2,), anchor=Anchor(1, peak_memory_bytes=10**7))
    status, output = command("compare", *(save(run(index, same, method=2)) for index in (1, 2)))
    assert (status, "now 2.00 s; baseline 2.00 s" in output) == (0, True), output


def test_compare_with_a_history_sees_smaller_changes(command, save):
    for index in range(5):
        save(run(index, result()))
    assert command("compare", ".mlx-bench", save(run(9, result(1.1)), "new"))[0] == 1


def test_unlike_machines_are_refused_unless_forced(command, save):
    files = save(run(1, result())), save(run(2, result(2), hardware=replace(MAC, chip_name="M1")))
    status, output = command("compare", *files)
    assert (status, "M3 Max against M1" in output) == (2, True)
    assert command("compare", *files, "--force")[0] == 1


@pytest.mark.parametrize("content", [None, "", "[]", '{"format": 2}', '{"benchmarks": [{"name": "x"}]}'])
def test_compare_names_a_bad_file(command, save, tmp_path, content):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    status, output = command("compare", "bad.json", save(run(1, result())))
    assert (status, "bad.json" in output) == (2, True)


def test_files_with_only_the_documented_keys_compare(command, tmp_path):
    for name, seconds in (("old", 1), ("new", 2)):
        document = {
            "format": 1,
            "hardware": {"chip_name": "M1"},
            "results": [{"id": "x", "seconds": seconds}],
        }
        (tmp_path / name).write_text(json.dumps(document))
    assert [command("compare", "old", other)[0] for other in ("old", "new")] == [0, 1]


def test_pytest_benchmarks_own_files_are_read(project, capsys):
    project.pytester.makepyfile(test_it="def test_it(benchmark):\n    benchmark(sorted, range(100))")
    project.run("--benchmark-json=old.json", "--benchmark-autosave", "--benchmark-max-time=0.01")
    document = json.loads((project.path / "old.json").read_text())
    document["benchmarks"][0]["stats"]["median"] *= 9
    (project.path / "new.json").write_text(json.dumps(document))
    assert [main(["compare", "old.json", other]) for other in ("old.json", "new.json")] == [0, 1]
    capsys.readouterr()
    assert main(["history", ".benchmarks"]) == 0
    assert "test_it.py::test_it" in capsys.readouterr().out


def test_history_shows_each_machine_and_where_a_step_began(command, save, tmp_path):
    for index in range(10):
        save(run(index, result(1.3 if index >= 6 else 1, id="a\x1b[2J\nb")))
    save(run(1, result(), hardware=replace(MAC, chip_name="M1")))
    (tmp_path / ".mlx-bench" / "stray").write_text("?")
    status, output = command("history")
    assert status == 0
    for text in (
        "M3 Max, 40 GPU",
        "M1, 40",
        "10 runs",
        "time +30.0% (times only, so it may be noise) at 2026-01-01, commits c0005..c0006",
        "stray",
    ):
        assert text in output
    assert r"a\x1b[2J\nb" in output
    assert "M3 Max" not in command("history", "-k", "TEST_IT")[1]


def test_history_without_one_says_how_to_start(command):
    status, output = command("history")
    assert (status, "--mlx-save" in output) == (2, True)


def test_accept_finds_the_projects_history_from_a_subfolder(command, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.pytest.ini_options]\nmlx_history = "perf"')
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    (tmp_path / "test_it.py").touch()
    assert command("accept", f"../{ID}", "--reason", "more precise")[0] == 0
    [accepted] = map(read_acceptance, tmp_path.glob("perf/accepted/*"))
    assert (accepted.ids, accepted.reason) == ((ID,), "more precise")


def test_accept_warns_of_a_mistyped_id(command, save):
    save(run(1, result()))
    assert f"did you mean {ID}?" in command("accept", "test_it.py::test_ti", "--reason=x")[1]


@pytest.mark.parametrize("words", [["--reason=x"], [ID, "--reason= "], ["--from=missing.json", "--reason=x"]])
def test_accept_refuses_to_write_an_empty_acceptance(command, tmp_path, words):
    assert command("accept", *words)[0] == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "covered"),
    [
        ("a/b.py::test_x[1]", True),
        ("a/b.py::test_x", True),
        ("a/b.py", True),
        ("a/", True),
        ("a/b.py::test", False),
    ],
)
def test_an_id_covers_what_it_would_select(given, covered):
    assert selects(given, "a/b.py::test_x[1]") is covered


def imported(folder, name, time, seconds, count=1):
    """A file of pytest-benchmark's."""
    stats = {"median": seconds, "iqr": seconds / 100}
    document = {
        "machine_info": {"system": "Darwin", "cpu": {"brand_raw": "Apple M2"}},
        "benchmarks": [{"fullname": f"test_op[{index}]", "stats": stats} for index in range(count)],
        "datetime": f"2026-03-{time}+00:00",
    }
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(document))
    return folder / name


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("flags", [(), ("--tolerance=5",)])
def test_a_clear_change_fails_however_many_benchmarks_there_are(command, tmp_path, count, flags):
    old = imported(tmp_path, "old.json", "01T12:00", 0.010, count)
    status, output = command("compare", old, imported(tmp_path, "new.json", "02T12:00", 0.014, count), *flags)
    assert (status, output.count("slower   ")) == (1, count)


def test_a_run_is_never_its_own_baseline(command, save, tmp_path):
    files = [save(run(index, result(seconds))) for index, seconds in enumerate([1, 2, 2, 2])]
    assert command("compare", ".mlx-bench", files[1])[0] == 1
    assert "never its own baseline" in command("compare", ".mlx-bench", files[0])[1]
    imported(tmp_path / "theirs", "1.json", "01T12:00", 1)
    imported(tmp_path / "theirs", "2.json", "02T12:00:01", 2)
    assert command("compare", "theirs", imported(tmp_path, "copy.json", "02T12:00:00", 2))[0] == 1


def test_real_runs_with_a_lucky_one_among_them_pass(command):
    folder = Path(__file__).parents[1] / "data" / "lucky-run"
    assert command("compare", folder / "history", folder / "unchanged.json")[0] == 0


@pytest.mark.parametrize(("hardware", "saved"), [(MAC, 1), (MAC, 6), (GUEST, 6)])
def test_a_slowdown_of_everything_is_slower_and_names_what_changed(command, save, hardware, saved):
    def results(seconds):
        shared = {"control_seconds": {"compute": seconds}}
        return result(seconds, **shared), result(seconds, id="mlx-suite::matmul", kind="matmul", **shared)

    for index in range(saved):
        save(run(index, *results(1), hardware=hardware))
    new = run(9, *results(2.7), hardware=hardware, mlx="0.33", conditions={"MLX_ENABLE_TF32": "0"})
    status, output = command("compare", ".mlx-bench", save(new, "new"))
    assert (status, output.count("slower   ")) == (1, 2)
    assert "MLX 0.32.5 -> 0.33; MLX_ENABLE_TF32 unset -> 0" in output


def test_compare_takes_the_projects_tolerance_and_names_a_damaged_acceptance(command, save, tmp_path):
    save(run(1, result()))
    new = save(run(2, result(1.5)), "new")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmlx_tolerance = 60 %")
    (tmp_path / ".mlx-bench" / "accepted").mkdir()
    (tmp_path / ".mlx-bench" / "accepted" / "torn.json").write_text("{")
    status, output = command("compare", ".mlx-bench", new)
    assert (status, "torn.json" in output) == (0, True)
    assert command("compare", ".mlx-bench", new, "--tolerance=10")[0] == 1


def test_a_run_that_was_cut_off_is_named(command, save):
    old, new = save(run(1, result(), result(id="b"))), save(run(2, result(), complete=False))
    assert "not run      b" in command("compare", old, new)[1]
    for words in (
        ["compare", old, new],
        ["compare", new, old],
        ["export", "--format=bencher"],
        ["export", "--format=csv"],
    ):
        assert "cut off" in command(*words)[1]


def test_accepting_the_rootdir_covers_everything(command, save):
    save(run(1, result()))
    new = save(run(2, result(2)), "new")
    assert command("compare", ".mlx-bench", new)[0] == 1
    assert "warning" not in command("accept", ".", "--reason=new compiler")[1]
    status, output = command("compare", ".mlx-bench", new)
    assert (status, "accepted: new compiler" in output) == (0, True)


def test_exporting_the_latest_run_leaves_old_files_unread(command, save):
    oldest, *_ = [save(run(index, result(1 + index))) for index in range(30)]
    oldest.write_text("damaged")
    assert json.loads(command("export", "--format=bencher")[1])[ID]["latency"]["value"] == 30e9
