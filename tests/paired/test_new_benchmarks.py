"""Which benchmark runs on which code. These runs only count, which needs few processes and no quiet."""

import os

import pytest

from tests.paired.conftest import Git
from tests.projects import HEADER

COUNT = ("--mlx-bench", "--mlx-count-only", "--mlx-against=main")
LIBRARY = """
import mlx.core as mx

def step(x):
    for _ in range({steps}):
        x = mx.sin(x)
    return x

def weights():
    return mx.ones((2048, 512), mx.{dtype})

def last_rows(x):
    return {last_rows}
"""
CHEAP = LIBRARY.format(steps=1, dtype="float16", last_rows="(x + 1)[-3:] * 1")
DEAR = LIBRARY.format(steps=50, dtype="float32", last_rows="(x + 1)[-3:]")
STEP = f"""{HEADER}import library
def test_step(mlx_benchmark):
    mlx_benchmark(library.step, mx.ones(4096))
"""


def verdicts(run, kind="work_verdict"):
    return {one["id"].partition("/")[2]: one.get(kind) for one in run.document["results"]}


def test_the_changes_benchmarks_run_on_the_bases_library_and_dropped_ones_are_named(project, git):
    dropped = STEP.replace("test_step", "test_dropped")
    git.commit({"pytest.ini": "[pytest]\npythonpath = .", "library.py": CHEAP})
    git.commit({"tests/test_old.py": STEP, "tests/test_kept.py": STEP + dropped})
    git("mv", "tests/test_old.py", "tests/test_moved.py")
    added = f"""{HEADER}
import library, shapes, sizes

def test_helped(mlx_benchmark, vector):
    mlx_benchmark(library.step, vector[: min(shapes.SIZE, sizes.SIZE)])

def test_new_function(mlx_benchmark, vector):
    mlx_benchmark(library.added, vector)

def test_inline(mlx_benchmark):
    mlx_benchmark(lambda x: x + 1, library.step(mx.ones(4096))[:0].sum())
"""
    git.write(
        {
            "library.py": f"{DEAR}added = step",
            "new_module.py": "from library import step",
            "sizes.py": "SIZE = 4096",
            "tests/shapes.py": "SIZE = 4096",
            "tests/conftest.py": f"{HEADER}@pytest.fixture\ndef vector():\n    return mx.ones(4096)",
            "tests/test_kept.py": STEP,
            "tests/test_added.py": added,
            "tests/test_module.py": STEP.replace("library", "new_module"),
        }
    )
    run = project.record(*COUNT, "--mlx-against-helpers=sizes.py", "--mlx-markdown=report.md")
    assert verdicts(run) == {
        "test_kept.py::test_step": "more",
        "test_moved.py::test_step": "more",
        "test_added.py::test_helped": "more",
        "test_added.py::test_inline": "unknown",
        "test_added.py::test_new_function": "new",
        "test_module.py::test_step": "new",  # no library file of the change reaches the base
    }
    reasons = verdicts(run, "reason")
    assert "both sides ran the same code" in reasons["test_added.py::test_inline"]
    assert "has no attribute 'added'" in reasons["test_added.py::test_new_function"]
    assert "No module named 'new_module'" in reasons["test_module.py::test_step"]
    assert reasons["test_added.py::test_helped"] is None
    assert run.document["vanished"] == ["tests/test_kept.py::test_dropped", "tests/test_old.py::test_step"]
    assert not any(one.get("seconds") for one in run.document["results"])
    run.assert_outcomes(failed=3, passed=3)
    report = (project.path / "report.md").read_text(encoding="utf-8").replace("\\", "")
    for text in ("ran on the base's code", "both sides ran the same code", "test_dropped"):
        assert text in report


def test_an_edited_module_that_goes_with_the_benchmarks_is_named(project, git):
    model = "import library\ndef step(x):\n    return library.step(x){}"
    files = {"perf/model.py": model.format(""), "perf/unused.py": "", "perf/touched.py": ""}
    git.commit({"pytest.ini": "[pytest]\npythonpath = .", "library.py": CHEAP, **files})
    git.write(files | {"perf/model.py": model.format(" * 2"), "perf/unused.py": "SIZE = 1"})
    git.write({"perf/test_it.py": STEP.replace("import library", "import touched, model as library")})
    run = project.record(*COUNT)
    assert run.results["test_step"]["work_verdict"] == "unknown"
    assert "the change's version of perf/model.py" in " ".join(run.stdout.str().split())


def test_more_work_in_an_edited_test_file_says_that_the_test_may_be_the_cause(project, git):
    closure = "def test_closure(mlx_benchmark):\n    x = mx.ones({})\n    mlx_benchmark(lambda: x + 1)"
    git.commit({"library.py": CHEAP, "test_it.py": STEP + closure.format(4096)})
    git.write({"test_it.py": STEP + closure.format(409600)})
    run = project.record(*COUNT)
    assert run.results["test_step"].get("reason") is None
    assert "its own code was edited" in run.results["test_closure"]["failure"]


def test_a_change_cannot_weaken_its_own_gate_unseen(project, git):
    test = "def test_{}(mlx_benchmark):\n    x = mx.ones({})\n    mlx_benchmark(lambda: library.step(x))\n"
    names = ("skipped", "deselected", "loosened", "shrunk")
    head = f"{HEADER}import library\n"
    raises = "def test_raises(mlx_benchmark):\n    mlx_benchmark(library.last_rows, mx.ones(8))\n"
    loads = "def test_loads(mlx_benchmark):\n    mlx_benchmark(library.last_rows, library.weights())\n"
    tests = "".join(test.format(name, 2**23 if name == "shrunk" else 2**19) for name in names)
    git.commit({"library.py": CHEAP, "test_it.py": head + tests + loads, "test_whole.py": STEP})
    marks = ["skip(reason='flaky')", "slow", "mlx_benchmark(tolerance=10_000)"]
    tests = "".join(
        f"@pytest.mark.{mark}\n{test.format(name, 2**19)}" for mark, name in zip(marks, names, strict=False)
    )
    git.write(
        {
            "library.py": f"import os\nos.environ['MLX_MAX_MB_PER_BUFFER'] = '9'\n{DEAR}",
            "test_it.py": head
            + tests
            + test.format("shrunk", 2**10)
            + loads
            + raises.replace("mx.ones(8)", "None"),
            "test_whole.py": f"{STEP}pytest.skip('later', allow_module_level=True)",
            "pytest.ini": "[pytest]\nmarkers = slow\naddopts = -m 'not slow'",
        }
    )
    run = project.record("--mlx-count-only", "--mlx-against=main", "--mlx-markdown=report.md")
    assert [run.results[f"test_{name}"]["work_verdict"] for name in ("loosened", "shrunk", "loads")] == [
        "more"
    ] * 3
    assert "asks for less work" in run.results["test_shrunk"]["reason"]
    assert run.results["test_raises"]["failure"].startswith("TypeError")
    top = (project.path / "report.md").read_text(encoding="utf-8").partition("###")[0]
    for text in (
        "**Skipped**: `test_it.py::test_skipped`",
        "**Deselected**: `test_it.py::test_deselected`",
        "**Skipped**: `test_whole.py::test_step`",
        "**Failed**: `test_it.py::test_raises`<br>TypeError",
        "the baseline's 5.0% applies",
        "BUFFER unset -&gt; 9",
    ):
        assert text in top


def test_the_last_benchmark_is_named_when_it_is_dropped(project, git):
    git.commit({"library.py": CHEAP, "test_it.py": STEP})
    git.write({"test_it.py": "def test_plain():\n    assert True"})
    assert project.record(*COUNT).document["vanished"] == ["test_it.py::test_step"]


def test_unchanged_tests_are_the_same_on_both_sides_and_chance_fails_none(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (folder := project.path / "größe").mkdir()
    # The option as pytest-randomly has it: a new seed in each process, unless one is given.
    conftest = """
import random

def pytest_addoption(parser):
    parser.addoption("--randomly-seed", default="default")

def pytest_configure(config):
    if config.option.randomly_seed == "default":
        config.option.randomly_seed = random.getrandbits(12) + 4096
"""
    tests = f"""{HEADER}
import library, sys

@pytest.mark.parametrize("case", {{("a", 4096), ("b", 4097), ("c", 4098), ("d", 4099)}})
def test_set(mlx_benchmark, case):
    mlx_benchmark(library.step, mx.ones(case[1]))

def test_seed(mlx_benchmark, pytestconfig):
    mlx_benchmark(library.step, mx.ones(pytestconfig.option.randomly_seed))

@pytest.mark.parametrize("path", [__file__])
def test_path(mlx_benchmark, path):
    mlx_benchmark(library.step, mx.ones(4096))

def test_input(mlx_benchmark):
    weights = library.weights()
    mlx_benchmark(lambda: weights[0, 0] + 1)

def test_retained(mlx_benchmark):
    mlx_benchmark(library.last_rows, mx.ones((512, 256)))

def test_luck(mlx_benchmark):
    # As with unseeded data, each process draws its own number of rows. The change's first draws more than
    # the base's, and the user's process most.
    with open({str(tmp_path / "draws")!r}, "a") as log:
        rows = 32 if "--mlx-count-only" in sys.argv else 24 if log.tell() == 0 else 16
        log.write(".")
    mlx_benchmark(lambda table: (table[:rows] * 2).sum(), mx.ones((32, 16384)))
"""
    git = Git(folder)
    ini = "[pytest]\npythonpath = .\naddopts = -p xdist.plugin -n 2 --dist=loadfile"
    git.commit({"pytest.ini": ini, "library.py": CHEAP, "conftest.py": conftest, "tests/test_it.py": tests})
    git.write({"library.py": DEAR})
    monkeypatch.chdir(folder)
    run = project.record(*COUNT, "-n", "0")

    luck, memory = (
        run.results.pop("test_luck"),
        [run.results.pop(f"test_{name}") for name in ("input", "retained")],
    )
    assert [(one["work_verdict"], one["against"].get("borrowed", False)) for one in run.results.values()] == [
        ("more", False)
    ] * 6
    assert [(one["outcome"], one["memory_reason"].partition(":")[0]) for one in memory] == [
        ("failed", "total memory is larger"),
        ("failed", "retained memory is larger"),
    ]
    assert (luck["outcome"], luck["memory_verdict"], luck.get("work_verdict")) == (
        "passed",
        "unknown",
        "unknown",
    )
    assert "grows with each call" not in run.stdout.str()


@pytest.mark.parametrize("flag", ["source", "helpers"])
def test_a_setting_that_names_nothing_is_refused(project, git, flag):
    git.commit({"library.py": CHEAP, "test_it.py": STEP})
    run = project.run(*COUNT, f"--mlx-against-{flag}=nowhere")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines([f"ERROR: --mlx-against-{flag}: * does not hold *nowhere"])
