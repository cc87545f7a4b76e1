"""The HTML report, opened offline in headless Chromium."""

import os
import random
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import Error, sync_playwright

from pytest_mlx.counting.work import OperationWork, Work
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.page import render_html
from pytest_mlx.results.records import Result
from pytest_mlx.results.result_file import dump_run
from pytest_mlx.results.sources import load_for_trends

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SHOWN = "section.machine:not([hidden])"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("google-chrome")
        try:
            chromium = playwright.chromium.launch(executable_path=program, args=FLAGS)
        except Error:
            if program or os.environ.get("CI"):
                raise
            pytest.skip("needs Chromium: run .ci/install-tools")
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Any script error, and any request but for the file itself, fails the test."""
    faults = []
    path = tmp_path / "report.html"

    def open_with(runs, **settings):
        path.write_text(render_html(runs), encoding="utf-8")
        page = browser.new_page(offline=True, **settings)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_with
    for context in browser.contexts:
        context.close()
    assert faults == []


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
    assert roofline["yours"]["text"] == ["slowed"]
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
    page.select_option(".sweep select", "rate")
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
    assert "c000009" in page.text_content('[data-chart="trend"] .xaxislayer-above')


def test_counted_work_is_on_the_roofline_and_has_a_trend(open_page, run, tmp_path):
    for number, one in enumerate(history(run, 4)):
        matmul = OperationWork(1, 10**11 * (1 + number // 2), 10**8)
        work = Work(
            2, matmul.flops, 10**9, by_operation={"Matmul": matmul, "<b>": OperationWork(1, 0, 9 * 10**8)}
        )
        result = replace(one.results[0], seconds=0.1, work=replace(work, repeatable=True))
        (tmp_path / f"{number}.json").write_text(dump_run(replace(one, results=(result,))))
    page = open_page(load_for_trends([tmp_path], pytest.fail))
    point = traces(page, "roofline")["yours"]
    assert (point["x"], point["y"], point["marker"]["symbol"]) == ([200], [2000], ["circle-open"])
    shares = {name: trace["x"][0] for name, trace in traces(page, "costs").items()}
    assert list(shares)[:2] == ["Matmul", "&lt;b&gt;"]
    assert sum(shares.values()) == pytest.approx(1, abs=0.001)
    cost = traces(page, "work")["cost"]
    assert (cost["x"], cost["y"]) == ([1, 2, 3, 4], pytest.approx([1, 1, 1.8, 1.8], rel=0.01))
    assert "~2.00 TFLOP/s" in page.inner_text(".results")


def test_machines_side_by_side(open_page, run, other_machine):
    smaller = replace(
        run, hardware=replace(run.hardware, total_memory_gb=48), time="2026-01-01T00:00:00+00:00"
    )
    page = open_page([run, other_machine, smaller])
    labels = ["M3 Max, 128 GiB", "M1 (virtual)", "M3 Max, 48 GiB"]
    assert page.locator("#fleet thead th").all_inner_texts() == ["Benchmark", *labels]
    assert traces(page, "fleet", "#fleet")["peak"]["x"] == [400, 400, 68.25]
    page.select_option("#machine", label="M1 (virtual)")
    assert traces(page, "kernels")["measured"]["x"] == [30]


def test_names_stay_text(open_page, awkward_run):
    named = replace(awkward_run.results[2], kind="bandwidth", name="<b>bold</b>", id="kernel")
    page = open_page([replace(awkward_run, results=(*awkward_run.results, named))])
    for index, result in enumerate(awkward_run.results):
        button = page.locator(".results button").nth(index)
        assert button.text_content() == one_line(result.id)
        button.dispatch_event("click")
        assert page.locator(".benchmark option:checked").text_content() == one_line(result.id)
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
