"""--mlx-operators, the TF32 label, and a kernel that MLX cannot run."""

import pytest

from pytest_mlx.measure.operators import OPERATORS

ONLY = ("--mlx-bench", "--mlx-suite=only")
NO_BFLOAT16 = """
    normal = mx.random.normal

    def refusing(shape, dtype=mx.float32, **options):
        if dtype == mx.bfloat16:
            raise RuntimeError("[metal::Device] Unable to load kernel\\nrbits")
        return normal(shape, dtype, **options)

    mx.random.normal = refusing
"""


def test_the_flag_adds_the_operators_and_leaves_the_other_ids(project):
    def ids(*flags):
        return {line for line in project.run(*ONLY, "--co", "-q", *flags).outlines if "::" in line}

    default, extended = ids(), ids("--mlx-operators")
    assert extended ^ default == {f"mlx-suite::test_operator[{name}]" for name in OPERATORS}
    assert default < extended


def test_an_operator_has_its_place_on_the_roofline(project):
    outcome = project.record(
        "--mlx-bench", "-v", "mlx-suite::test_operator[rms_norm]", "--mlx-html=report.html"
    )
    [result] = outcome.results.values()
    shares = (
        result["bandwidth_gbs"] / result["ceiling_bandwidth_gbs"],
        result["gflops"] / result["ceiling_gflops"],
    )
    assert result["ceiling_efficiency"] == pytest.approx(max(shares))
    outcome.stdout.fnmatch_lines(["operators", "  rms_norm *", "*-bound; *of the measured ceiling*"])
    assert '"intensity"' in (project.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("flags", [(), ("--mlx-bench", "--mlx-suite=off")])
def test_the_flag_is_refused_where_it_would_do_nothing(project, flags):
    project.run("--mlx-operators", *flags).stderr.fnmatch_lines(["ERROR: --mlx-operators *"])


def test_a_tf32_ceiling_is_labelled_and_keeps_its_id(project):
    project.write("import pytest_mlx.bench.ceilings as it\nit.uses_tf32 = lambda target: True", "conftest.py")
    outcome = project.record(*ONLY, "-k", "float32 or dispatch", "--mlx-markdown=report.md")
    assert [one["tf32"] for one in outcome.results.values()] == [None, True]
    outcome.stdout.fnmatch_lines(["  float32 (TF32) *"])
    assert "(TF32)" in (project.path / "report.md").read_text(encoding="utf-8")


def test_a_kernel_that_cannot_run_gives_one_line_and_leaves_the_rest(project, hardware):
    project.write(NO_BFLOAT16, "conftest.py")
    project.write("""
        @pytest.mark.mlx_benchmark(flops=8)
        def test_needs_that_ceiling(mlx_benchmark):
            mlx_benchmark(mx.sin, mx.ones(8, mx.bfloat16))
    """)
    outcome = project.record("--mlx-bench", "-k", "bfloat16 or 4-bit or that_ceiling", "-rs")
    measured = [name for name, one in outcome.results.items() if one["seconds"]]
    assert measured == ["test_quantized[4-bit]", "test_needs_that_ceiling"]
    outcome.stdout.fnmatch_lines(["*MLX cannot run test_matmul*: *Unable to load kernel rbits"])
    outcome.stdout.no_fnmatch_line("*RuntimeError*")
    assert outcome.ret == (0 if hardware.has_gpu and hardware.virtual else 1)
