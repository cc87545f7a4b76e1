"""The HTML report, opened offline in headless Chromium."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from pytest_mlx.counting.work import LineWork, OperationWork, Work
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.records import Result
from pytest_mlx.results.result_file import dump_run
from pytest_mlx.results.sources import load_runs

SHOWN = "section.machine:not([hidden])"


def traces(page, chart, within=SHOWN):
    element = page.locator(f'{within} [data-chart="{chart}"]')
    element.locator(".main-svg").first.wait_for()
    return {trace["name"]: trace for trace in element.evaluate("element => element.data")}


def history(run, count, benchmarks=1):
    """Each benchmark takes 2 ms, and 3 ms from the middle run on."""
    noise, start = random.Random(0), datetime(2025, 1, 1, tzinfo=UTC)
    return [
        replace(
            run,
            time=(start + timedelta(hours=number)).isoformat(),
            commit=f"c{number:06}",
            results=tuple(
                Result(
                    f"test_{name}", (0.002 if number < count / 2 else 0.003) * noise.gauss(1, 0.005), "gpu"
                )
                for name in range(benchmarks)
            ),
        )
        for number in range(count)
    ]


def test_the_charts_hold_the_runs_figures(open_page, run):
    page = open_page([run])
    kernels = traces(page, "kernels")
    assert (kernels["measured"]["x"], kernels["peak, 400 GB/s"]["x"]) == ([320, 352], [400, 400])
    sweep = traces(page, "sweep")["measured"]
    assert (sweep["x"], sweep["y"]) == ([2**20, 2**26], [90, 340])
    roofline = traces(page, "roofline")
    assert (roofline["yours"]["x"], roofline["yours"]["y"]) == ([10], [333])
    assert roofline["yours"]["text"] == ["test_slowed"]
    ridge = (roofline["memory"]["x"][-1], roofline["memory"]["y"][-1])
    assert (
        ridge
        == pytest.approx((12000 / 352, 12000))
        == (roofline["float16"]["x"][0], roofline["float16"]["y"][0])
    )
    assert traces(page, "trend")["slower or failed"]["y"] == [3]
    assert "test_slowed" in page.inner_text(".problem")
    assert page.locator(".heading h2").all_inner_texts() == ["Your benchmarks", "Built-in suite"]


def test_a_sweep_has_a_plot_of_time_or_rate(open_page, sweep_run):
    page = open_page([sweep_run])
    lines = traces(page, "scaling")
    assert (lines["float32"]["x"], lines["float32"]["y"]) == ([256, 4096], pytest.approx([256, 4096]))
    assert "16.0x" in page.inner_text(".sweep table")
    page.select_option(".sweep select", "GB/s")
    page.locator('[data-chart="scaling"] .ytitle', has_text="GB/s").wait_for()
    assert traces(page, "scaling")["float16"]["y"] == [2, 2]


def test_a_run_of_a_few_benchmarks_leaves_the_others_on_the_page(open_page, run):
    steady, slowed = run.results[-2:]
    later = replace(run, results=(steady,), time="2026-03-02T12:00:00+00:00", vanished=(slowed.id,))
    page = open_page([run, later])
    rows = page.locator(".results tbody tr").all_inner_texts()
    assert ["2026-03-01" in row for row in rows] == [False] + [True] * 5
    assert "test_steady" in rows[0]
    assert traces(page, "kernels")["measured"]["x"] == [320, 352]


def test_a_trend_shows_its_band_its_step_and_the_commit(open_page, run):
    page = open_page(history(run, 20))
    trend = traces(page, "trend")
    first, _, _, second, _, _ = trend["level"]["y"]
    assert (first, second) == pytest.approx((2, 3), rel=0.01)
    assert trend["noise"]["y"][0] < first < trend["noise"]["y"][2]
    assert "commit c000003" in trend["runs"]["hovertext"][3]
    (step,) = page.locator(".steps li").all_inner_texts()
    assert "c000010" in step
    assert page.locator("figure:visible").count() == 1  # no empty cards
    assert "c000010" in page.text_content('[data-chart="trend"] .xaxislayer-above')


def test_counted_work_is_on_the_roofline_and_has_a_trend(open_page, run, tmp_path):
    for number, one in enumerate(history(run, 4)):
        matmul = OperationWork(1, 10**11 * (1 + number // 2), 10**8)
        work = Work(
            2, matmul.flops, 10**9, by_operation={"Matmul": matmul, "<b>": OperationWork(1, 0, 9 * 10**8)}
        )
        result = replace(one.results[0], seconds=0.1, work=replace(work, repeatable=True))
        (tmp_path / f"{number}.json").write_text(dump_run(replace(one, results=(result,))))
    page = open_page(load_runs([tmp_path], pytest.fail))
    point = traces(page, "roofline")["yours"]
    assert (point["x"], point["y"], point["marker"]["symbol"]) == ([200], [2000], ["circle-open"])
    assert page.locator(".costs li p span").all_inner_texts()[:2] == ["Matmul 90%", "<b> 10%"]
    cost = traces(page, "work")["estimated cost"]
    assert (cost["x"], cost["y"]) == ([1, 2, 3, 4], pytest.approx([1, 1, 1.8, 1.8], rel=0.01))
    assert "~2.00 TFLOP/s" in page.inner_text(".results")


def test_the_trend_blames_the_commit_that_added_the_work(open_page, run):
    runs = history(run, 8)
    for number, seconds in enumerate([1, 1.02, 0.99, 1, 1.01, 1.84, 1.86, 2.1]):
        matmul = OperationWork(count := 1 + number // 7, count * 10**12, 0)
        lines = {"model.py:7": LineWork("step", "x = x @ x", count, matmul.flops, kinds={"Matmul": count})}
        work = Work(count, matmul.flops, by_operation={"Matmul": matmul}, repeatable=True, by_line=lines)
        runs[number] = replace(runs[number], results=(Result("test_it", seconds, "gpu", work=work),))
    real, noise = open_page(runs).locator(".steps li").all_inner_texts()
    assert all(words in real for words in ("more work", "..c000007", "model.py:7", "1 more Matmul"))
    assert all(words in noise for words in ("times only", "..c000005", "the work is the same"))


def test_a_generation_shows_its_rates_its_memory_and_what_is_unknown(open_page, run):
    work = Work(900, waits=9, complete=False, missing=("why",), repeatable=True, unknown={"flops", "bytes"})
    memory = {"total_memory_bytes": 2**30, "peak_memory_bytes": 0, "retained_memory_bytes": 2**20}
    call = Result(
        "t.py::test_generate", 0.5, work=work, items=4, unit="images", items_per_second=8.0, **memory
    )
    rate = Result(f"{call.id}::decode", 0.02, rate_of=call.id, unit="tokens", items_per_second=50.0)
    page = open_page([replace(run, results=(call, rate))])
    assert [" ".join(row.split()) for row in page.locator(".results tbody tr").all_inner_texts()] == [
        "test_generate 500.0 ms 8.00 images/s 1 GiB 1 MiB",
        "test_generate::decode 50.0 tokens/s",
    ]
    assert "900 operations, 9 waits; FLOPs and bytes are unknown" in page.inner_text(".costs li")
    assert traces(page, "work")["estimated cost"]["y"] == [1]
    assert "known cost" in page.text_content('[data-chart="work"] .ytitle')
    page.select_option(".benchmark", index=1)
    page.locator('[data-chart="trend"] .ytitle', has_text="tokens/s").wait_for()
    assert traces(page, "trend")["runs"]["y"] == [50]


def test_runs_that_were_only_counted_show_work_and_no_time(open_page, crowded_runs):
    runs = [
        replace(run, results=tuple(replace(result, seconds=None) for result in run.results[6:]))
        for run in crowded_runs[:3]
    ]
    page = open_page(runs)
    assert traces(page, "work")["estimated cost"]["y"] == [1, 1]
    assert page.locator("figure:visible h3").all_inner_texts() == ["Counted work", "Where the cost lies"]
    assert page.locator(".results tbody tr").count() == 25


def test_a_row_of_the_machines_table_has_one_unit(open_page, run, other_machine):
    both = replace(run.results[-1], gflops=2000.0, bound="compute")
    others = (replace(both, gflops=20.0, bound="memory"), replace(run.results[-2], seconds=2.0))
    page = open_page([replace(run, results=(both, run.results[-2])), replace(other_machine, results=others)])
    cells = page.locator("#fleet td").all_inner_texts()
    assert cells == ["2,000 GFLOP/s", "20.0 GFLOP/s", "2.00 ms", "2,000 ms"]


def test_machines_side_by_side(open_page, run, other_machine):
    smaller = replace(
        run, hardware=replace(run.hardware, total_memory_gb=48), time="2026-01-01T00:00:00+00:00"
    )
    page = open_page([run, other_machine, smaller])
    labels = ["M3 Max, 40 GPU cores, 128 GiB, gpu", "M1 (virtual)", "M3 Max, 40 GPU cores, 48 GiB, gpu"]
    assert page.locator("#fleet thead th").all_inner_texts() == ["Benchmark", *labels]
    assert traces(page, "fleet", "#fleet")["peak"]["x"] == [400, 400, 68.25]
    page.select_option("#machine", label="M1 (virtual)")
    assert traces(page, "kernels")["measured"]["x"] == [30]


def test_names_stay_text(open_page, awkward_run):
    named = replace(awkward_run.results[2], kind="bandwidth", name="<b>bold</b>", id="kernel")
    page = open_page([replace(awkward_run, results=(*awkward_run.results, named))])
    for index, result in enumerate(awkward_run.results):
        button, name = page.locator(".results button").nth(index), one_line(result.id).split("::", 1)[-1]
        assert button.text_content() == name
        button.dispatch_event("click")
        assert page.locator(".benchmark option:checked").text_content() == name
    assert page.locator('[data-chart="kernels"] .ytick').text_content() == "<b>bold</b>"
    roofline = page.locator('[data-chart="roofline"]')
    roofline.evaluate("chart => Plotly.Fx.hover(chart, [{curveNumber: 1, pointNumber: 2}])")
    assert awkward_run.results[2].id in page.locator(".hovertext").text_content()
    assert page.evaluate("window.injected") is None
    assert page.locator("main :is(a, img, b, script)").count() == 0


def test_a_phone_needs_no_sideways_scrolling_and_follows_the_theme(open_page, run, other_machine):
    long = replace(run.results[-1], id="test_" + "x" * 300)
    runs = [replace(run, results=(*run.results, long)), other_machine]
    page = open_page(runs, viewport={"width": 360, "height": 740}, color_scheme="light")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    paper = "document.querySelector('.chart').layout.paper_bgcolor"
    assert page.evaluate(paper) == "#ffffff"
    page.emulate_media(color_scheme="dark")
    page.locator('.main-svg[style*="rgb(24, 29, 36)"]').first.wait_for()


def test_a_run_that_timed_nothing(open_page, run):
    page = open_page([replace(run, results=())])
    assert page.locator("figure:visible, table").count() == 0


def test_1000_runs_of_100_benchmarks(open_page, run, tmp_path):
    page = open_page(history(run, 1000, benchmarks=100))
    assert (tmp_path / "report.html").stat().st_size < 8e6
    page.fill("input", "TEST_73")
    page.click(".results tr:visible button")
    assert page.locator(".benchmark option:checked").text_content() == "test_73"
    assert len(traces(page, "trend")["runs"]["y"]) == 1000
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
