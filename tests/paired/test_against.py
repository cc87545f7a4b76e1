"""--mlx-against as a user runs it. The benchmarks watch the clock, so a busy machine changes no verdict."""

import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

from pytest_mlx.paired.messages import Side
from pytest_mlx.paired.sides import Invocation, new_acceptances
from pytest_mlx.repository import Repository
from tests.paired.sources import AGAINST, FAST, SLOW, STEP
from tests.projects import HEADER

TESTS = (
    STEP
    + """
@pytest.mark.mlx_benchmark(tolerance=100_000)
def test_lenient(mlx_benchmark):
    mlx_benchmark(model.step, mx.ones(4096))

def test_memory(mlx_benchmark):
    mlx_benchmark(lambda: (model.pause(0.02), model.allocate()))

def test_chatty(mlx_benchmark):
    def call():
        os.write(1, b'["Timed", {"seconds": 1e-9}]\\n\\xff')
        model.pause(0.002)
        return mx.ones(4096) + 1
    mlx_benchmark(call)

def test_resized(mlx_benchmark):
    mlx_benchmark(mx.sin, mx.ones(SIZE))

def test_repaired(mlx_benchmark):
    assert SIZE == 8192, "broken at the base"
    mlx_benchmark(mx.sin, mx.ones(4096))

def test_enabled(mlx_benchmark):
    if SIZE == 4096:
        pytest.skip("not yet")
    mlx_benchmark(mx.sin, mx.ones(4096))

def test_setting(mlx_benchmark):
    mlx_benchmark(lambda: (model.pause(float(os.environ.get("PAUSE", 0.002))), mx.ones(4096) + 1))

@pytest.mark.parametrize("path", [__file__], ids=[__file__])
def test_flags(mlx_benchmark, path):
    mlx_benchmark.configure(workload={"tf32": os.environ["MLX_ENABLE_TF32"], "seeded": random.random()})
    mlx_benchmark(steady, mx.ones(4096))

def test_promoted(mlx_benchmark):
    mlx_benchmark(lambda x: model.promote(model.step(x)), mx.ones((256, 256), mx.float16))

def test_harmless(mlx_benchmark):
    mlx_benchmark(lambda x: (model.pause(0.03), model.repeat(x)), mx.ones(16))

def test_named(mlx_benchmark):
    async def awaited(x):
        return model.step(x)
    parts = {"steady": steady, "awaited": awaited}
    for name in ("removed", "steady", "awaited") if SIZE == 4096 else ("awaited", "added", "steady"):
        mlx_benchmark.named(name)(parts.get(name, steady), mx.ones(4096))

@pytest.mark.mlx_benchmark
class TestCase(unittest.TestCase):
    def test_parts(self):
        for fn in (model.step, steady):
            with self.subTest(fn=fn):
                self.mlx_benchmark(fn, mx.ones(4096))

def steady(x):
    model.pause(0.002)
    return x + 1
"""
)


def test_path_arguments_lead_to_the_sides_own_files_except_for_data(tmp_path):
    working, base = tmp_path / "work", Side("the base", tmp_path / "base")
    for file in ("work/models/README", "base/models/README", "work/weights", "work/a.ini", "base/a.ini"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    expected = {
        f"--rootdir={working}": f"--rootdir={base.tree}",
        f"{working}/a.ini": f"{base.tree}/a.ini",
        "--own=a.ini": "--own=a.ini",
        "--untracked=./weights": f"--untracked={working}/weights",
        f"--models={working}/models": f"--models={working}/models",
        "-k weights": "-k weights",
    }
    invocation = Invocation(working, working, working, tuple(expected), (), {}, tmp_path)
    assert invocation.arguments_for(base, tmp_path)[-len(expected) :] == list(expected.values())


def test_a_value_that_names_a_new_file_and_a_subtest_with_a_long_path_are_paired(project, git):
    conftest = 'def pytest_addoption(parser):\n    parser.addoption("--size", choices=["small"])'
    tests = f"""{HEADER}
import model, unittest

def test_data(mlx_benchmark, pytestconfig):
    with open(pytestconfig.getoption("size")) as file:
        mlx_benchmark(model.repeat, mx.ones(int(file.read())))

@pytest.mark.mlx_benchmark
class TestFiles(unittest.TestCase):
    def test_each(self):
        with self.subTest(file=os.path.join(os.path.dirname(__file__), "a" * 40)):
            self.mlx_benchmark(model.repeat, mx.ones(4096))
"""
    git.commit({"model.py": FAST, "conftest.py": conftest, "test_it.py": tests})
    git.write({"model.py": SLOW, "small": "4096", "cpu/notes.txt": ""})
    results = project.bench(*AGAINST, "--mlx-count-only", "--size=small", "--mlx-device=cpu").results
    assert [one["work_verdict"] for one in results.values()] == ["more", "more"]
    assert (project.path / "cpu/notes.txt").exists()


def state(git):
    files = {path: path.read_bytes() for path in (git.folder / ".git").rglob("*") if path.is_file()}
    del files[git.folder / ".git/index"]  # pytest-benchmark's `git describe` refreshes the times in it
    return (
        files,
        git("ls-files", "--stage"),
        git("--no-optional-locks", "status", "--porcelain"),
        (git.folder / "lib/src/model.py").read_text(),
    )


def test_every_kind_of_verdict_on_uncommitted_work_in_a_subfolder(
    project, git, leftovers, tmp_path, monkeypatch
):
    git.commit(
        {"lib/pytest.ini": "[pytest]", "lib/src/model.py": FAST, "lib/test_it.py": TESTS + "SIZE = 4096"}
    )
    base = git("rev-parse", "HEAD").strip()
    git.write({"lib/src/model.py": SLOW, "lib/test_it.py": TESTS + "SIZE = 8192", "lib/test_added.py": STEP})
    git.write({"lib/conftest.py": "import os\nos.environ['PAUSE'] = '0.05'"})
    git.write({"lib/pytest.ini": "[pytest]\nmlx_tf32 = on\nmlx_isolate = true"})
    monkeypatch.setenv("PYTHONPATH", str(git.folder / "lib/src"), prepend=os.pathsep)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    before = state(git)

    files = (f"--junitxml={tmp_path}/junit.xml", f"--mlx-html={tmp_path}/page.html")
    run = project.bench(*AGAINST, *files, str(git.folder / "lib"))
    results = {one["id"].removeprefix("test_it.py::test_"): one for one in run.document["results"]}
    assert {name: (one["verdict"], one["outcome"]) for name, one in results.items()} == {
        "step": ("slower", "failed"),
        "lenient": ("same", "passed"),
        "memory": ("same", "failed"),
        "chatty": ("same", "passed"),
        "resized": ("unknown", "passed"),  # this and the next two are the change's, on the base's code
        "enabled": ("unknown", "passed"),
        "test_added.py::test_step": ("slower", "failed"),
        "setting": ("slower", "failed"),  # the change's conftest.py does not reach the base
        f"flags[{git.folder}/lib/test_it.py]": ("same", "passed"),  # but its options for measuring do
        "repaired": (None, "failed"),
        "promoted": ("slower", "failed"),
        "harmless": ("same", "passed"),
        "named::awaited": ("slower", "failed"),
        "named::added": ("same", "passed"),
        "named::steady": ("same", "passed"),
        "test_it.py::TestCase::test_parts::fn=step": ("slower", "failed"),
        "test_it.py::TestCase::test_parts::fn=steady": ("same", "passed"),
    }
    step, change, against = results["step"], results["step"]["change"], results["step"]["against"]
    assert 0 < change["low"] < change["estimate"] < change["high"]
    assert step["seconds"] / against["seconds"] == pytest.approx(1 + change["estimate"])
    assert (against["commit"], against["versions"]) == (base, run.document["versions"])
    assert len(against["ratios"]) >= 4
    assert results["memory"]["memory_verdict"] == "larger"
    assert "both sides ran the same code" in results["resized"]["reason"]
    borrowed = {name for name, one in results.items() if (one["against"] or {}).get("borrowed")}
    assert borrowed >= {"resized", "enabled", "named::added", "named::steady", "test_added.py::test_step"}
    assert borrowed.isdisjoint({"step", "memory", "promoted"})
    assert run.document["vanished"] == ["test_it.py::test_named::removed"]
    work = {name: results[name]["work_verdict"] for name in ("step", "harmless", "resized")}
    assert work == {"step": "same", "harmless": "more", "resized": "unknown"}
    assert "the work is the same" in step["work_reason"]

    failures = {
        one.get("name"): one[0].text for one in ET.parse(tmp_path / "junit.xml").iter("testcase") if len(one)
    }
    assert "Matmul now runs in float32, was float16" in failures["test_promoted"]
    assert "peak memory is larger" in failures["test_memory"]
    assert f"pairs of processes, commit {base[:12]}" in failures["test_step"]
    assert "broken at the base" in failures["test_repaired"]
    run.stdout.fnmatch_lines(
        [
            "  pair 1 of at least 4: test_*.py::test_*, after * s",
            "::error file=lib/src/model.py,line=5,title=Slower*",
        ]
    )
    assert (tmp_path / "summary.md").read_text().count(f"in turns against commit {base[:12]}") == 1
    assert f"in turns against commit {base[:12]}" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert state(git) == before
    assert leftovers() == []


@pytest.mark.quick
def test_an_acceptance_holds_until_the_base_has_it_and_the_change_is_saved(project, git):
    git.commit({"model.py": FAST, "test_it.py": STEP})
    git.write({"model.py": SLOW})
    subprocess.run(
        [sys.executable, "-m", "pytest_mlx", "accept", "test_it.py", "--reason=deeper"], check=True
    )
    strict = ("-p", "no:cacheprovider", "--strict-config")
    run = project.bench(*AGAINST, "--mlx-save", "--mlx-fail-on=new", *strict)
    assert (run.ret, run.results["test_step"]["reason"]) == (0, "accepted: deeper")
    (saved,) = (git.folder / ".mlx-bench").glob("*.json")
    (result,) = json.loads(saved.read_text())["results"]
    assert result["seconds"] >= 0.03
    assert len(result["acceptances"]) == 1

    merged = Side("the base", git.folder, git.commit())
    assert list(new_acceptances(git.folder / ".mlx-bench", Repository(git.folder), merged)) == []


def test_what_does_not_fit_twice_takes_turns_by_process(project, git, tmp_path):
    conftest = f"""
import os, psutil, pytest
import mlx.core as mx
from pytest_mlx.measure.device import Target

Target.free_bytes = lambda self: 2**22

@pytest.fixture
def weights(pytestconfig):
    others = [one for one in psutil.Process().parent().children() if one.pid != os.getpid()]
    with open({str(tmp_path / "others")!r}, "a") as log:
        print(len(others), file=log)
    return mx.ones(2**21) + 1
"""
    large = "def test_large(mlx_benchmark, weights):\n    mlx_benchmark(lambda: model.step(weights[:4096]))\n"
    git.commit({"model.py": FAST, "conftest.py": conftest, "test_it.py": STEP + large})
    git.write({"model.py": SLOW})
    results = project.bench(*AGAINST).results
    assert (results["test_step"]["verdict"], results["test_step"].get("reason")) == ("slower", None)
    assert results["test_large"]["verdict"] == "slower"
    assert "whole processes took turns" in results["test_large"]["reason"]
    assert set((tmp_path / "others").read_text().split()[1:-1]) == {"0"}


def test_two_environments_take_turns_in_balanced_order_and_fresh_processes(project, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nSIDE=B exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    project.write(f"""
        def test_it(mlx_benchmark):
            def call():
                start = time.monotonic()
                while time.monotonic() < start + 0.025:
                    pass
                with open({str(tmp_path / "calls")!r}, "a") as log:
                    print(os.environ.get("SIDE", "C"), os.getpid(), start, time.monotonic(), file=log)
                return mx.ones(4096) + 1
            mlx_benchmark(call)
    """)
    suite = ("--mlx-suite=on", "--mlx-operators", "-k", "test_it or rms_norm", "--mlx-against-time=0")
    results = project.bench(f"--mlx-against-python={python}", "--mlx-tolerance=10000", *suite).results
    assert any(name.startswith("test_operator") for name in results)
    for one in results.values():
        assert (one["against"]["python"], len(one["against"]["ratios"])) == (str(python), 4)
        assert one["work_verdict"] == "same"

    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    moments = [float(moment) for call in calls for moment in call[2:]]
    assert moments == sorted(moments)
    processes = list(dict.fromkeys((side, process) for side, process, *_ in calls))
    assert "".join(side for side, _ in processes) == "CBBCCBBC" + "C"  # the last is the user's own
    for first, second in zip(processes[0:-1:2], processes[1::2], strict=True):
        turns = [(side, process) for side, process, *_ in calls if (side, process) in (first, second)]
        assert turns[-4:] == [first, second, second, first]
