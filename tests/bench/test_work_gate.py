"""The work gate, as a user meets it."""

import shutil
from pathlib import Path

from pytest_mlx.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "test_work.py"
SLOWDOWNS = """
    from example import *
    del test_the_model_stays_in_bfloat16, test_the_activation_is_one_kernel
    del test_the_loop_never_waits, test_a_step_does_not_copy_the_cache

    SLOW = "SLOW" in os.environ

    def test_float32(mlx_benchmark, layers, x):
        mlx_benchmark(scaled_by_an_array if SLOW else scaled, layers, x)

    def test_compile(mlx_benchmark):
        mlx_benchmark(mish if SLOW else mx.compile(mish), mx.ones((WIDTH, WIDTH)))

    def test_item(mlx_benchmark, x):
        mlx_benchmark(total_loss_by_item if SLOW else total_loss, [x] * 16)

    def test_cache(mlx_benchmark, x):
        cache = {"keys": mx.zeros((4096, WIDTH), mx.bfloat16)}
        mlx_benchmark(store_by_copying if SLOW else store_in_place, cache, 7, x)

    def test_python(mlx_benchmark, x):
        mlx_benchmark(lambda: (time.sleep(0.02 * SLOW), -x))
"""
CAUSES = {
    "test_float32": "Matmul now runs in float32, was bfloat16",
    "test_compile": "less is fused by mx.compile: 0 regions, was 1",
    "test_item": "16 waits for MLX (mx.eval, .item() or the like), was 0",
    "test_cache": "1 more Concatenate (+8 MiB)",
    "test_python": "the work is the same, which points at the machine, MLX or Python",
}


def test_each_slowdown_has_its_cause_named_from_one_saved_run(project, monkeypatch, capsys):
    shutil.copy(EXAMPLE, project.path / "example.py")
    project.write(SLOWDOWNS)
    first = project.bench("--mlx-save")
    assert {one["work_verdict"] for one in first.results.values()} == {"new"}

    monkeypatch.setenv("SLOW", "1")
    slow = project.bench("--mlx-markdown=report.md", "--mlx-html=report.html")
    capsys.readouterr()  # pytester repeats the output of each run
    main(["compare", str(next(project.path.glob(".*/**/2*.json"))), "result.json"])
    reports = [(project.path / name).read_text() for name in ("report.md", "report.html")]
    reports += [" ".join(slow.stdout.str().split()), capsys.readouterr().out]
    for name, cause in CAUSES.items():
        result = slow.results[name]
        assert result["work_verdict"] == ("same" if name == "test_python" else "more")
        assert [cause in text for text in reports] == [True] * 4
        # A CPU may be faster in float32 than in bfloat16, and then the timing excuses the added work.
        if result["change"]["high"] > result["change"]["tolerance"]:
            assert result["outcome"] == "failed"
            assert cause in result["failure"]

    assert main(["accept", "test_it.py", "--reason=meant"]) == 0
    accepted = project.bench()
    accepted.assert_outcomes(passed=5)
    assert {one["work_verdict"] for one in accepted.results.values()} == {"new"}


def test_more_work_is_explained_when_the_test_fails_for_another_reason(project, monkeypatch):
    project.write("""
        SLOW = "SLOW" in os.environ

        def test_it(mlx_benchmark):
            mlx_benchmark.configure(max_memory=1 if SLOW else None)
            step = (lambda x: mx.abs(mx.abs(x))) if SLOW else (lambda x: time.sleep(0.1) or mx.abs(x))
            mlx_benchmark(step, mx.ones(2**20))
    """)
    project.bench("--mlx-save")
    monkeypatch.setenv("SLOW", "1")
    slow = project.bench()
    assert "If this is intended" not in slow.results["test_it"]["failure"]
    assert "1 more Abs" in " ".join(slow.stdout.str().split())


def test_estimates_are_marked_and_declared_figures_stay(project):
    project.write("""
        a = mx.ones((64, 64))

        def test_nothing(mlx_benchmark):
            mlx_benchmark(lambda: a @ a)

        @pytest.mark.mlx_benchmark(flops=64**3)
        def test_half(mlx_benchmark):
            mlx_benchmark(lambda: a @ a)

        @pytest.mark.mlx_benchmark(flops=64**2)
        def test_wrong(mlx_benchmark):
            mlx_benchmark(lambda: a @ a)

        def test_growing(mlx_benchmark):
            mlx_benchmark(lambda state: state.update(all=mx.concatenate([state["all"], a[:1]])), {"all": a})
    """)
    outcome = project.bench()
    nothing, half, growing = (outcome.results[f"test_{name}"] for name in ("nothing", "half", "growing"))
    assert (nothing["flops"], nothing["gflops"], nothing["work"]["flops"]) == (None, None, 2 * 64**3)
    assert half["flops"] == 64**3
    assert (growing["work"]["repeatable"], growing["work_verdict"]) == (False, "new")
    outcome.stdout.re_match_lines([r".*test_nothing.* ~[\d.]+ G"])
    assert outcome.stdout.str().count("flops is declared as") == 1
    assert "declared as 4,096, but MLX's graph for one call has 524,288" in outcome.stdout.str()
