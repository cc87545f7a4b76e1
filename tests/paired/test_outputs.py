"""Outputs under --mlx-against, in a timeline and in compare(), as a user meets them."""

from pytest_mlx.cli import main
from tests.projects import HEADER

COUNTED = ("--mlx-against=main", "--mlx-count-only")
LIBRARY = """import mlx.core as mx
import mlx.nn as nn

def root(x):
    y = mx.{root}(x)
    return y * 2

def product(x):
    return {product}

{decorator}
def draw(logits):
    return mx.random.categorical(logits / 0.8)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def __call__(self, x):
        return self.second({hidden})

def weights():
    return mx.random.normal((64, 64)) * {spread}
"""
BASE = LIBRARY.format(
    root="exp", product="(x @ x) @ x", decorator="", hidden="self.first(x @ x @ x)", spread=1
)
CHANGE = LIBRARY.format(
    root="log", product="x @ (x @ x)", decorator="@mx.compile", hidden="self.first(x)", spread=2
)
TESTS = f"""{HEADER}
import library, mlx.nn as nn, numpy as np

@pytest.fixture
def x():
    return mx.random.normal((64, 64))

def test_nan(mlx_benchmark, x):
    mlx_benchmark(library.root, x)

def test_rounding(mlx_benchmark, x):
    mlx_benchmark(lambda: {{"y": library.product(x), "took": time.perf_counter(), "text": "words".upper()}})

def test_sampler(mlx_benchmark):
    mlx_benchmark(lambda x: mx.stack([library.draw(x) for _ in range(6)]), mx.sin(mx.arange(4096.0)))

def test_module(mlx_benchmark, x):
    mlx_benchmark(nn.Sequential(nn.RMSNorm(64), library.Block(), nn.GELU()), x)

def test_weights(mlx_benchmark):
    mlx_benchmark(mx.tanh, library.weights())

def test_unseeded(mlx_benchmark, x):
    mlx_benchmark(lambda: x + mx.array(np.random.default_rng().normal(size=64)))

@pytest.mark.mlx_benchmark(output_tolerance=None)
def test_unchecked(mlx_benchmark, x):
    mlx_benchmark(library.root, x)
"""


def test_every_verdict_on_outputs(project, git):
    git.commit({"library.py": BASE, "test_it.py": TESTS})
    git.write({"library.py": CHANGE})
    run = project.bench(*COUNTED, "--mlx-markdown=report.md")
    results = {name.removeprefix("test_"): one for name, one in run.results.items()}
    assert {name: (one["output_verdict"], one["outcome"]) for name, one in results.items()} == {
        "nan": ("broken", "failed"),
        "rounding": ("same", "passed"),
        "sampler": ("changed", "passed"),
        "module": ("changed", "passed"),
        "weights": (None, "passed"),
        "unseeded": (None, "passed"),
        "unchecked": (None, "passed"),
    }
    assert "it begins at library.py:5, in root" in results["nan"]["failure"]
    report = (project.path / "report.md").read_text(encoding="utf-8")
    assert "**1 regression, 2 with less work and a changed output, 2 not compared, 2 same.**" in report
    for words in (
        "integers or text part at output&#91;",
        "the first module that differs is Sequential.layers.1 (Block)",
        "inputs or random weights differ, first in argument 0",
        "the base disagrees with itself",
        "the same within rounding: relative RMS error",
    ):
        assert words in report
    run.stdout.fnmatch_lines(["changed output: test_it.py::test_module", "*less work, changed output*"])
    assert "WORDS" not in report + (project.path / "result.json").read_text(encoding="utf-8")


def test_a_change_cannot_weaken_the_check_of_its_outputs(project, git):
    test = "{}\ndef test_{}(mlx_benchmark):\n    mlx_benchmark(library.{}, mx.arange(-8, 8))\n"
    option = "@pytest.mark.mlx_benchmark(output_tolerance={})".format
    cases = {
        "ended": ("root", "", option(None)),
        "widened": ("scale", option(0.01), option(0.9)),
        "integers": ("shift", "", option(0.9)),
        "narrowed": ("scale", option(0.9), option(0.01)),
        "unchecked": ("root", option(None), option(None)),
    }

    def files(side, root, number):
        library = f"import mlx.core as mx\nroot = lambda x: mx.{root}(x)\n"
        library += f"scale = lambda x: x * {number}.0\nshift = lambda x: x + {number}\n"
        tests = (test.format(options[side], name, fn) for name, (fn, *options) in cases.items())
        return {"library.py": library, "test_it.py": f"{HEADER}import library\n{''.join(tests)}"}

    git.commit(files(0, "exp", 2))
    git.write(files(1, "log", 3))
    run = project.bench(*COUNTED, "--mlx-markdown=report.md")
    verdicts = [run.results[f"test_{name}"]["output_verdict"] for name in cases]
    assert verdicts == ["broken", "changed", "changed", "changed", None]
    report = (project.path / "report.md").read_text(encoding="utf-8")
    for words in ("from the default to None", "from 0.01 to 0.9", "from the default to 0.9"):
        assert f"was changed {words}; the stricter applies" in report
    assert run.results["test_unchecked"]["reason"] is None


def test_a_timed_run_fails_on_a_changed_output_if_asked(project, git):
    git.commit({"library.py": BASE, "test_it.py": TESTS})
    git.write({"library.py": CHANGE})
    flags = ("--mlx-against=main", "--mlx-tolerance=10000", "--mlx-fail-on= Changed", "-k", "module")
    result = project.bench(*flags).results["test_module"]
    assert (result["verdict"], result["output_verdict"], result["outcome"]) == ("same", "changed", "failed")
    assert "(Block)" in result["failure"]
    assert "pytest-mlx accept" in result["failure"]


def test_a_timeline_finds_the_commit_that_changed_only_the_numbers(git, capsys):
    source = "def shift(x):\n    return x + {}\n"
    test = (
        f"{HEADER}import library\ndef test_it(mlx_benchmark):\n    mlx_benchmark(library.shift, mx.ones(8))"
    )
    git.commit({"library.py": source.format(1), "test_it.py": test})
    git.commit({"library.py": source.format(1.0)})
    wrong = git.commit({"library.py": source.format(3)}, "Shift further")
    assert main(["timeline", "HEAD~2.."]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"{wrong[:7]} Shift further\n  test_it.py::test_it\n    the output changed: ")
    assert "relative RMS error 0.5 at output" in output
    assert "Steps at 1 of 2 commits" in output


COMPARISONS = """
    def test_wrong(mlx_benchmark):
        assert mlx_benchmark.compare(lambda x: x * 2, lambda x: x * 2.1, mx.ones(4096)).speedup

    def test_nan(mlx_benchmark):
        mlx_benchmark.compare(mx.abs, lambda x: mx.sqrt(x) ** 2, -mx.ones(4096))

    @pytest.mark.mlx_benchmark(output_tolerance="10%")
    def test_allowed(mlx_benchmark):
        mlx_benchmark.compare(lambda x: x * 2, lambda x: x * 2.1, mx.ones(4096))

    def test_random(mlx_benchmark):
        mlx_benchmark.configure(setup=lambda: (mx.random.normal((4096,)),))
        mlx_benchmark.compare(lambda x: x + mx.random.normal(), lambda x: mx.random.normal() + x)

    def test_shared_state(mlx_benchmark):
        def step(state):
            state["x"] = state["x"] + 1
            return state["x"]
        mlx_benchmark.compare(step, step, {"x": mx.ones(4096)})
"""


def test_compare_gives_no_speedup_for_other_numbers(project):
    project.write(COMPARISONS)
    results = project.bench().results
    assert {name: (one["output_verdict"], bool(one["speedup"])) for name, one in results.items()} == {
        "test_wrong": ("changed", False),
        "test_nan": ("broken", False),
        "test_allowed": ("same", True),
        "test_random": ("same", True),
        "test_shared_state": (None, True),
    }
    assert "set the option output_tolerance" in results["test_wrong"]["failure"]
    assert "it begins at test_it.py:9" in results["test_nan"]["failure"]
    assert "disagrees with itself" in results["test_shared_state"]["reason"]


def test_compare_fails_in_an_ordinary_run_too(project):
    project.write(COMPARISONS)
    outcome = project.run()
    outcome.assert_outcomes(passed=3, failed=2)
    outcome.stdout.fnmatch_lines(["the output changed: relative RMS error 0.048 at output*"])
