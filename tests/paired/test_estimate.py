"""--mlx-estimate, end to end. No weight is ever computed, and none of these models would fit."""

import json
import subprocess
import sys

import mlx.core as mx
import pytest

GB = 10**9
LIBRARY = """
import time
import mlx.core as mx
from mlx import nn

HAD_METAL = mx.metal.is_available()

class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed = nn.Embedding(32768, 32768)
        self.layers = [nn.Linear(32768, 32768, bias=False) for _ in range(layers)]

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + nn.silu(layer(mx.fast.rms_norm(x, None, 1e-5)))
        return mx.argmax(self.embed.as_linear(x[-1:]), axis=-1)

def generate(model, prompt, most):
    start = time.perf_counter()
    token, count = model(prompt), 0
    mx.eval(token)
    first = time.perf_counter()
    while count < most and token.item() != 0:
        token, count = model(token), count + 1
        # change
    mx.eval(token)
    return {"prompt": len(prompt) / (first - start), "generation": count / (time.perf_counter() - first)}
"""
SLOWER_DECODING = LIBRARY.replace("# change", "token = model(token)")
TESTS = """
import mlx.core as mx, pytest
from mlx import nn
import library

@pytest.fixture(scope="module")
def model():
    model = library.Model(15)
    model.set_dtype(mx.float16)
    nn.quantize(model, bits=8)
    mx.eval(model.parameters())
    return model

@pytest.mark.requires_chip("M3 Max")
def test_generate(mlx_benchmark, model):
    rates = {name: lambda found, name=name: found[name] for name in ("prompt", "generation")}
    mlx_benchmark.configure(rates=rates, tokens=4)
    mlx_benchmark(library.generate, model, mx.arange(4096), 4)
    raise AssertionError("a check of its values")
"""
WEIGHT_BYTES = 16 * 32768**2 * (1 + 4 / 64)
M3_MAX = "--mlx-estimate=M3 Max 64GB"


@pytest.mark.quick
def test_a_model_that_this_machine_cannot_hold_is_estimated(project, git):
    checks = """
def test_no_benchmark():
    raise AssertionError

def test_the_machine_answers(mlx_benchmark, hardware):
    assert library.HAD_METAL and mx.default_device() == mx.gpu != mx.cpu and hardware.gpu_cores == 40
    limit = mx.device_info()["max_recommended_working_set_size"]
    assert (round(limit / 2**30), mx.set_wired_limit(limit), mx.set_wired_limit(0)) == (52, 0, limit)
    assert (mx.arange(10, stream=mx.gpu) * 2).sum().item() == 90
    kernel = mx.fast.metal_kernel(name="k", input_names=["a"], output_names=["b"], source="")
    x = mx.zeros((2**15, 2**15))
    mlx_benchmark(kernel, inputs=[x], output_shapes=[x.shape], output_dtypes=[mx.float16], grid=(1, 1, 1))

@pytest.mark.requires_chip("M1")
def test_another_chip(mlx_benchmark):
    raise AssertionError

def test_a_rate_without_a_clock(mlx_benchmark):
    mlx_benchmark.configure(rates={"fixed": lambda _: 3.0})
    mlx_benchmark(mx.exp, mx.zeros(8))
"""
    git.write({"library.py": LIBRARY, "conftest.py": "import library", "test_it.py": TESTS + checks})
    run = project.record(M3_MAX, "--mlx-profile", "--mlx-markdown=report.md")
    run.assert_outcomes(passed=2, skipped=2, deselected=1)

    result = run.results["test_generate"]
    estimate = result["estimate"]
    assert (result["seconds"], result["outcome"], result["work"]["waits"]) == (None, "passed", 5)
    assert (estimate["machine"], estimate["fits"]) == ("M3 Max 40-core 64GB", True)
    assert WEIGHT_BYTES < result["total_memory_bytes"] <= estimate["memory_bytes"] < WEIGHT_BYTES + 2 * GB
    rates, (low, high) = estimate["rates"], estimate["seconds_range"]
    assert low < estimate["seconds"] < high
    assert estimate["seconds"] == pytest.approx(4096 / rates["prompt"] + 4 / rates["generation"], rel=0.01)
    assert 0.6 < rates["generation"] * WEIGHT_BYTES / (400 * GB) < 1  # of the chip's bandwidth
    seconds, on_m3_max, least_gb = estimate["chips"]["M3 Max"]
    assert (seconds, on_m3_max, least_gb) == (estimate["seconds"], rates, 48)
    assert estimate["chips"]["M1"][1]["generation"] < rates["generation"] / 4
    assert estimate["chips"]["M1"][2] is None

    kernel = run.results["test_the_machine_answers"]
    assert kernel["work"]["bytes"] == 6 * 2**30
    assert "only partly known" in kernel["reason"]
    assert run.results["test_a_rate_without_a_clock"]["estimate"]["rates"] == {}
    run.stdout.fnmatch_lines(["*no estimate for the rate fixed*"])
    run.stdout.fnmatch_lines(["*read values that were not computed*", "*library.py:25*"])
    run.stdout.fnmatch_lines(["  M3 Max * from 48 GB", "profile of *", "*(estimated)*", "*~* library.py:17*"])
    assert "tokens/s (estimated); needs" in (project.path / "report.md").read_text()


def test_nothing_that_an_estimate_lacks_passes_in_silence(project):
    project.write("""
        import datetime, unittest

        def weights():
            return mx.ones((2**14, 2**14))

        def timed(clock, times):
            def call(w):
                start = clock()
                mx.eval(w + 1)
                times.append(clock() - start)
                return len(times) / sum(times)
            return call

        @pytest.mark.mlx_benchmark(rates={"kept": lambda rate: rate, "plain": float})
        @pytest.mark.parametrize("how", ["clock", "other_clock", "running_mean"])
        def test_rate(mlx_benchmark, how):
            clock = (lambda: datetime.datetime.now().timestamp()) if how == "other_clock" else time.time
            times = []
            mlx_benchmark.configure(setup=lambda: how != "running_mean" and times.clear())
            mlx_benchmark(timed(clock, times), weights())

        def test_deadline(mlx_benchmark):
            def call(w):
                start = time.monotonic()
                while time.monotonic() < start + 0.01:
                    time.sleep(0.002)
                return w + 1
            mlx_benchmark(call, weights())

        def test_read_before(mlx_benchmark):
            mlx_benchmark(mx.exp, weights()[: 1 + (weights() > 0).sum().item()])

        def test_crash_between(mlx_benchmark):
            mlx_benchmark.named("first")(mx.exp, weights())
            mx.no_such_function()

        def test_save(mlx_benchmark, tmp_path):
            mx.save(tmp_path / "scratch.npy", mx.ones(2**20))
            mx.save(file="golden.npy", arr=mx.ones(2**20))

        @pytest.mark.mlx_benchmark
        class TestCase(unittest.TestCase):
            def test_check(self):
                self.assertEqual(self.mlx_benchmark(mx.sum, weights()).item(), 2**28)
    """)
    run = project.record(M3_MAX)
    run.assert_outcomes(passed=5, failed=2, skipped=1)
    results = run.results
    estimate = results["test_rate[clock]"]["estimate"]
    assert estimate["rates"] == pytest.approx(
        dict.fromkeys(["kept", "plain"], 1 / estimate["seconds"]), rel=0.05
    )
    for how in ("other_clock", "running_mean"):
        assert results[f"test_rate[{how}]"]["estimate"]["lacks"] == ["kept", "plain"]
    assert "were not computed" in results["test_read_before"]["reason"]
    assert "AttributeError" in results["test_crash_between"]["failure"]
    assert results["test_save"]["failure"].endswith("does not compute to golden.npy")
    assert not (project.path / "golden.npy").exists()
    assert results["TestCase::test_check"]["estimate"]["fits"]


def test_what_does_not_fit_fails_and_names_the_smallest_mac(project, git):
    large = "def test_large(mlx_benchmark):\n    mlx_benchmark(mx.sum, mx.zeros((2**16, 2**16), mx.int8))\n"
    git.write({"library.py": LIBRARY, "test_it.py": TESTS.replace("M3 Max", "M1") + large})
    run = project.record("--mlx-estimate= m1  8gb")
    run.assert_outcomes(failed=1, passed=1)
    result = run.results["test_generate"]
    assert (result["estimate"]["fits"], result["outcome"]) == (False, "failed")
    assert "does not fit M1 7-core 8GB" in result["failure"]
    assert result["estimate"]["smallest_mac"].endswith("32GB")
    assert result["estimate"]["smallest_mac"] in result["failure"]


def test_slower_decoding_fails_behind_a_long_prompt(project, git):
    git.commit({"library.py": LIBRARY, "test_it.py": TESTS})
    assert project.record(M3_MAX, "--mlx-save").ret == 0
    assert project.record(M3_MAX).results["test_generate"]["work_verdict"] == "same"
    git.write({"library.py": SLOWER_DECODING})
    for base in ([], ["--mlx-against=main"]):
        run = project.record(M3_MAX, "--mlx-markdown=report.md", *base)
        result = run.results["test_generate"]
        assert (run.ret, result["work_verdict"], result["output_verdict"]) == (1, "same", None)
        assert "generation is slower" in result["failure"]
        assert "prompt" not in result["failure"]
        assert result["causes"][0]["path"] == "library.py"
        report = (project.path / "report.md").read_text()
        assert f" to {result['estimate']['rates']['generation']:.2f} tokens/s (estimated); needs" in report

    git.commit()
    command = [sys.executable, "-m", "pytest_mlx", "timeline", "HEAD~1..", "--estimate=M3 Max 64GB"]
    assert "generation is slower" in subprocess.check_output(command, cwd=project.path, text=True)
    for file in (project.path / ".mlx-timeline").glob("commit-*.json"):
        assert json.loads(file.read_text())["results"][0]["estimate"]["fits"]


def test_without_the_flag_arrays_that_cannot_fit_get_an_error(project):
    project.write("""
        @pytest.fixture
        def weights():
            mx.eval(found := [mx.zeros((2**20, 2**20)) for _ in range(4)])
            return found

        def test_fixture(mlx_benchmark, weights):
            pass

        def test_argument(mlx_benchmark):
            mlx_benchmark(mx.sum, mx.zeros((2**20, 2**20)))

        def test_on_the_way(mlx_benchmark):
            mlx_benchmark(lambda x: (x @ x.T).sum().item(), mx.ones((2**20, 1)))
    """)
    run = project.record("--mlx-count-only")
    run.assert_outcomes(failed=2, errors=1)
    assert [("--mlx-estimate" in one["failure"]) for one in run.results.values()] == [True] * 3


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--mlx-estimate=M3 Max 7GB"], "*--mlx-estimate: no Mac is sold as*"),
        (["--mlx-estimate=cuda"], "*'cuda' is not a machine*"),
        (["--mlx-estimate=M1", "--mlx-device=cpu"], "*cannot be used with --mlx-device=cpu*"),
    ],
)
def test_a_bad_request_is_refused(project, arguments, error):
    run = project.run(*arguments)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines([error])


MEMORY_TESTS = """
import mlx.core as mx, pytest
from mlx import nn, optimizers

def matrix():
    return mx.ones((1024, 1024))

def test_step_whose_loss_is_not_evaluated(mlx_benchmark):
    model, optimizer = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)), optimizers.Adam(1e-3)
    state = [model.state, optimizer.state]

    def train(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, gradients)
        return loss

    def step(x, compiled=mx.compile(train, inputs=state, outputs=state)):
        loss = compiled(x)
        mx.eval(state)
        return loss

    mlx_benchmark(step, mx.ones((2, 1024)))

@pytest.mark.parametrize("activation", [mx.sigmoid, nn.silu], ids=["plain", "compiled"])
def test_work_that_varies(mlx_benchmark, activation):
    state = {"cache": matrix(), "rows": 1}

    def step(x):
        rows = state["rows"] = state["rows"] % 7 + 1
        state["cache"][:rows] = activation(x[:rows])
        mx.eval(state["cache"])
        return (state["cache"] * 2).sum()

    mlx_benchmark(step, matrix())

@pytest.mark.parametrize("first", [0, 1])
def test_lengths_that_take_turns(mlx_benchmark, first):
    inputs, calls = [matrix(), mx.ones((4096, 1024))], [first]

    def step():
        calls[0] += 1
        mx.eval(hidden := nn.silu(inputs[calls[0] % 2]))
        mx.eval(nn.gelu(hidden) + hidden)

    mlx_benchmark(step)

def test_loop_that_leaves_cycles(mlx_benchmark):
    def loop(x):
        for step in range(330):
            cycle = [x + step]
            cycle.append(cycle)
            mx.eval(cycle[0])

    mlx_benchmark(loop, matrix())
"""


@pytest.mark.skipif(mx.device_count(mx.gpu) > 0, reason="a GPU's own allocator is measured")
def test_an_estimate_needs_the_memory_of_a_run_that_computes(project, git):
    git.write({"test_it.py": MEMORY_TESTS})
    counted, estimated = (
        {
            name: [round(result[f"{figure}_memory_bytes"] / 2**20) for figure in ("peak", "total")]
            for name, result in project.record(flag).results.items()
        }
        for flag in ("--mlx-count-only", M3_MAX)
    )
    assert estimated == counted
    assert counted["test_work_that_varies[compiled]"] == counted["test_work_that_varies[plain]"] == [4, 12]
    assert counted["test_loop_that_leaves_cycles"][0] == 4
    assert [counted[f"test_lengths_that_take_turns[{first}]"][0] for first in (0, 1)] == [32, 32]


def test_what_is_not_estimated_has_no_memory_figures(project, git):
    test = """
import itertools
import mlx.core as mx
from mlx import nn

def test_it(mlx_benchmark):
    inputs = itertools.cycle([mx.ones((512, 1024)), mx.ones((4096, 1024))])
    mlx_benchmark(lambda: nn.silu(next(inputs)))
"""
    git.write({"test_it.py": test})
    (result,) = project.record(M3_MAX).results.values()
    assert result["estimate"]["seconds"] is None
    assert (result["peak_memory_bytes"], result["total_memory_bytes"]) == (None, None)
