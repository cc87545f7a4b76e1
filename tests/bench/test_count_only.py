"""--mlx-count-only against the history, as a user meets it."""

import csv
import io
import json

from pytest_mlx.cli import main
from pytest_mlx.measure.device import default_device_name

COUNT = ("--mlx-bench", "--mlx-count-only")
BENCHMARKS = """
    import itertools, unittest

    WORSE = "WORSE" in os.environ
    x = mx.ones((256, 256))

    def step(x):
        for _ in range(3 + WORSE):
            x = mx.sin(x)
        return x

    def test_unchanged(mlx_benchmark):
        mlx_benchmark(mx.cos, x)

    def test_work(mlx_benchmark):
        mlx_benchmark(step, x)

    def test_weights(mlx_benchmark):
        weights = {"used": x, "spare": mx.ones(2**18, mx.float32 if WORSE else mx.float16)}
        mlx_benchmark(lambda: -weights["used"])

    def test_pinned(mlx_benchmark):
        mlx_benchmark(lambda: mx.exp(x)[:4][:3] if WORSE else -mx.exp(x)[:3])

    def test_no_flops(mlx_benchmark):
        square = mx.eye(64)
        mlx_benchmark(lambda: (step(x), mx.linalg.qr(square, stream=mx.cpu)))

    def test_varies(mlx_benchmark):
        lengths = itertools.count(1)
        mlx_benchmark(lambda: sum([mx.ones(4)] * (next(lengths) + 50 * WORSE)))

    def test_reads_timings(mlx_benchmark):
        mlx_benchmark(step, x)
        assert mlx_benchmark.result.seconds < 0

    def test_skips_itself(mlx_benchmark):
        mlx_benchmark(step, x)
        pytest.skip("the output is not to be trusted")

    @pytest.mark.mlx_benchmark
    class TestCase(unittest.TestCase):
        def test_reads_timings(self):
            self.mlx_benchmark(step, x)
            assert self.mlx_benchmark.result.seconds < 0
"""


def compared(capsys, status):
    capsys.readouterr()  # pytester repeats the output of each run
    assert main(["compare", ".mlx-bench", "result.json"]) == status
    return capsys.readouterr().out


def test_work_and_memory_are_gated_without_a_clock_and_under_xdist(project, monkeypatch, capsys):
    project.write(BENCHMARKS)
    saved = project.record(*COUNT, "--mlx-save")
    saved.assert_outcomes(passed=6, skipped=3)
    assert len(saved.results) == 8
    assert "test_skips_itself" not in saved.results
    assert {(result["seconds"], result["outcome"]) for result in saved.results.values()} == {(None, "passed")}

    monkeypatch.setenv("WORSE", "1")
    worse = project.record(*COUNT, "-p", "xdist.plugin", "-n2", "--mlx-markdown=r.md", "--mlx-html=r.html")
    worse.assert_outcomes(passed=1, failed=7, skipped=1)
    results = worse.results
    assert {name: (result["work_verdict"], result["memory_verdict"]) for name, result in results.items()} == {
        "test_unchanged": ("same", "same"),
        "test_work": ("more", "same"),
        "test_weights": ("same", "larger"),
        "test_pinned": ("less", "larger"),
        "test_no_flops": ("more", "same"),
        "test_varies": ("more", "same"),
        "test_reads_timings": ("more", "same"),
        "TestCase::test_reads_timings": ("more", "same"),
    }
    assert all((result["outcome"] == "failed") == bool(result["failure"]) for result in results.values())
    assert results["test_no_flops"]["work_compared"] == ["operations", "bytes"]

    reports = [(project.path / name).read_text() for name in ("r.md", "r.html")]
    reports += [" ".join(worse.stdout.str().split()), compared(capsys, status=1)]
    for said in (
        "1 more Sin",
        "total memory is larger",
        "retained memory is larger",
        "FLOPs are unknown, because",
    ):
        assert [said in text for text in reports] == [True] * 4, said

    assert main(["export", "result.json", "--format=csv"]) == 0
    rows = {row["id"].partition("::")[2]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert (rows["test_no_flops"]["seconds"], rows["test_no_flops"]["work_flops"]) == ("", "")
    assert rows["test_no_flops"]["work_unknown"].startswith("FLOPs are unknown, because")
    assert int(rows["test_work"]["work_flops"]) == 4 * 256 * 256

    assert main(["accept", "--from=result.json", "--reason=meant"]) == 0
    strict = project.record(*COUNT, "--mlx-fail-on=inconclusive,new")
    assert [name for name, result in strict.results.items() if result["failure"]] == []


def test_rates_are_judged_reported_and_not_missed_by_a_run_that_only_counts(project, monkeypatch, capsys):
    project.write("""
        SPEED = float(os.environ.get("SPEED", 1000))

        @pytest.mark.mlx_benchmark(tokens=4, rates={"decode": lambda output: output[1]})
        def test_it(mlx_benchmark):
            mlx_benchmark(lambda x: (-x, SPEED), mx.ones(8))
    """)
    project.bench("--mlx-save")
    counted = project.record(*COUNT, "--mlx-save", f"--mlx-device={default_device_name()}")
    assert (list(counted.results), counted.document["vanished"]) == (["test_it"], [])
    assert counted.results["test_it"]["work_verdict"] == "same"
    assert "decode" not in compared(capsys, status=0)

    monkeypatch.setenv("SPEED", "100")
    slow = project.bench("--mlx-markdown=r.md", "--mlx-html=r.html")
    rate = slow.results["test_it::decode"]
    assert (rate["verdict"], rate["outcome"], rate["work_verdict"]) == ("slower", "failed", None)
    reports = [(project.path / name).read_text() for name in ("r.md", "r.html")]
    for text in (*reports, slow.stdout.str(), compared(capsys, status=1)):
        assert "100.0 tokens/s" in text
        assert "1,000 tokens/s" in text

    def exported(*flags):
        assert main(["export", "result.json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert exported("--format=bencher")[rate["id"]] == {"items-per-second": {"value": 100}}
    by_rate = exported("--format=github-action-benchmark", "--metric=rate")
    assert [entry["unit"] for entry in by_rate] == ["tokens/s"] * 2
    assert len(exported("--format=github-action-benchmark")) == 1


def test_memory_is_measured_again_before_it_fails_but_max_memory_holds_every_peak(project, monkeypatch):
    project.write("""
        import itertools

        @pytest.mark.parametrize("limit", [None, 2**21])
        def test_it(mlx_benchmark, limit):
            calls, spike = itertools.count(1), int(os.environ.get("SPIKE", 0))
            mlx_benchmark.configure(max_memory=limit)
            mlx_benchmark(lambda: mx.arange(2**20 if next(calls) == spike else 2**16).sum())
    """)
    project.record(*COUNT, "--mlx-save")
    monkeypatch.setenv("SPIKE", "8")  # one of the calls that first measure the memory
    free, limited = project.record(*COUNT).results.values()
    assert (free["memory_verdict"], free["outcome"]) == ("same", "passed")
    assert "over max_memory" in limited["failure"]


def test_memory_is_judged_on_the_same_calls_however_many_are_timed(project, monkeypatch):
    project.write("""
        pytestmark = pytest.mark.filterwarnings("ignore:mlx_benchmark")
        KEPT = []

        def test_filling(mlx_benchmark):
            def fill():
                made = mx.arange(2**16)
                if "WORSE" in os.environ and len(KEPT) < 20:
                    KEPT.append(made)
                return made.sum()

            mlx_benchmark(fill)

        def test_compared(mlx_benchmark):
            def grow(cache):
                cache.append(mx.arange(2**12))

            mlx_benchmark.compare(grow, grow, [])
    """)
    project.record(*COUNT, "--mlx-save", f"--mlx-device={default_device_name()}")  # as it is timed
    monkeypatch.setenv("WORSE", "1")
    results = project.record("--mlx-bench", "--mlx-suite=off", "--benchmark-max-time=0.02").results
    assert [result["memory_verdict"] for result in results.values()] == ["larger", "same"]
