"""The HTML report in a reader's hands: on a phone, after Back and by keyboard, in Chromium and WebKit."""

import glob
import itertools
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from pytest_mlx.report.page import render_html
from tests.report.test_page import SHOWN, history, traces

CHECKS = Path(__file__).with_name("page_checks.js").read_text()
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
TREND = f'{SHOWN} [data-chart="trend"]'
LAST = "test_scaled_dot_product_attention[13, float16]"


def faults(found):
    return {name: cases for name, cases in found.items() if cases}


@pytest.mark.parametrize("settings", [{}, PHONE | {"color_scheme": "dark"}], ids=["desk", "dark phone"])
def test_a_crowded_page_can_be_read(open_page, crowded_runs, settings):
    crowded_runs[2] = replace(crowded_runs[2], complete=False)  # for a caution's orange text
    page = open_page(crowded_runs, **settings)
    page.locator(f"{SHOWN} .key li").first.wait_for()
    assert faults(page.evaluate(f"() => {{ {CHECKS} }}")) == {}
    names = page.locator(f"{SHOWN} .costs code").all_inner_texts()
    assert len(set(names)) == 26
    key = page.locator(f"{SHOWN} .key li").all_inner_texts()
    assert sorted("; ".join(key).split("; ")) == sorted(names)
    assert page.locator(f'{SHOWN} [data-chart="roofline"] .textpoint text').count() == len(key)
    assert page.locator(f"{SHOWN} .figure option").all_inner_texts() == [
        "time (us)",
        "GFLOP/s (estimated)",
        "GB/s (estimated)",
    ]
    assert page.get_attribute(".changes .interval", "class") == "interval off-right"
    page.click("header a")
    assert -1 < page.locator("#fleet").bounding_box()["y"] < 100  # scrolling rounds to whole pixels


def test_a_swipe_on_any_chart_scrolls_the_page(open_page, crowded_runs):
    page = open_page(crowded_runs, **PHONE)
    touch = page.context.new_cdp_session(page)
    charts = page.locator(".chart:visible").all()
    assert len(charts) == 7
    for chart in charts:
        chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
        plot, before = chart.locator(".nsewdrag").bounding_box(), page.evaluate("scrollY")
        x, y = plot["x"] + plot["width"] / 2, plot["y"] + plot["height"] / 2
        for kind, moved in [("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 6))]:
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y + moved}]})
        page.wait_for_function("before => scrollY < before - 40", arg=before)
        touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})


def test_after_back_the_charts_match_the_menus(open_page, crowded_runs):
    page = open_page(crowded_runs)
    page.select_option("#machine", label="M1 (virtual)")
    page.select_option(f"{SHOWN} .benchmark", label=LAST)
    page.select_option(f"{SHOWN} .figure", "GB/s (estimated)")
    page.goto("about:blank")
    page.go_back()
    page.locator(f'{SHOWN} [data-chart="scaling"] .ytitle', has_text="GB/s").wait_for()
    assert page.locator(f"#machine :checked, {SHOWN} .benchmark :checked").all_inner_texts() == [
        "M1 (virtual)",
        LAST,
    ]
    assert page.inner_text(f"{SHOWN} h2").startswith("M1")
    assert traces(page, "trend")["runs"]["y"] == [6.5]


def test_a_zoom_can_be_reset_and_the_keyboard_reads_each_point(open_page, crowded_runs):
    page = open_page(crowded_runs)
    chart, reset = page.locator(TREND), page.locator(f"{SHOWN} .reset:visible")
    chart.scroll_into_view_if_needed()
    plot = chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(plot["x"] + 20, plot["y"] + 50)
    page.mouse.down()
    page.mouse.move(plot["x"] + plot["width"] / 2, plot["y"] + 50, steps=3)
    page.mouse.up()
    reset.click()
    reset.wait_for(state="hidden")
    assert chart.evaluate("chart => chart.layout.xaxis.range") == [0.5, 3.5]
    for day in (1, 2, 3):
        page.keyboard.press("ArrowRight")
        chart.locator(".hovertext", has_text=f"2026-03-0{day}").wait_for()  # Plotly throttles its labels
        assert f"2026-03-0{day}" in page.text_content(f"{TREND} + .readout")


@pytest.mark.parametrize("settings", [{}, PHONE], ids=["desk", "phone"])
def test_at_any_zoom_the_commit_of_a_step_has_a_label_and_none_repeats(open_page, run, settings):
    runs = history(run, 46)
    runs[20:22] = [replace(runs[20], time=one.time) for one in runs[20:22]]  # one commit, run twice
    chart = open_page(runs, **settings).locator(TREND)
    for zoom in ([0.5, 46.5], [12.2, 31.7], [20.8, 24.4], [22.6, 24.4]):
        chart.evaluate("(chart, zoom) => Plotly.relayout(chart, {'xaxis.range': zoom})", zoom)
        chart.locator(".xtick", has_text="c000023").wait_for()
        labels = chart.locator(".xtick text").all_text_contents()
        assert 1 < len(labels) == len(set(labels))
        edges = sorted(
            (box["x"], box["x"] + box["width"])
            for box in (tick.bounding_box() for tick in chart.locator(".xtick").all())
        )
        assert all(left[1] < right[0] for left, right in itertools.pairwise(edges))


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ({"bandwidth", "matmul"}, "ceilings of memory and arithmetic that"),
        ({"bandwidth"}, "ceilings of memory that"),
        (set(), "Run the built-in suite too"),
    ],
)
def test_the_roofline_names_only_the_ceilings_that_it_draws(open_page, run, kinds, words):
    page = open_page([replace(run, results=tuple(one for one in run.results if one.kind in {None, *kinds}))])
    assert len(traces(page, "roofline")) == 1 + len(kinds)
    assert words in page.inner_text('figure:has([data-chart="roofline"]) figcaption')


@pytest.fixture
def webkit():
    """WebKitGTK, which has Safari's engine, on a screen of its own."""
    driver, programs = shutil.which("WebKitWebDriver"), glob.glob("/usr/lib/*/webkit2gtk-*/MiniBrowser")  # noqa: PTH207
    if not (driver and programs and shutil.which("Xvfb")):
        pytest.skip("needs Debian's webkit2gtk-driver and xvfb")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1280x1024x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as screen:
        try:
            options = webdriver.WebKitGTKOptions()
            options.binary_location = programs[0]
            options.add_argument("--automation")
            environ = os.environ | {"DISPLAY": f":{screen.stdout.readline().strip()}"}
            with webdriver.WebKitGTK(options, webdriver.WebKitGTKService(driver, env=environ)) as browser:
                yield browser
        finally:
            screen.terminate()


@pytest.mark.filterwarnings("ignore:setting remote_server_addr:DeprecationWarning")  # selenium's own call
def test_in_webkit(webkit, crowded_runs, tmp_path):
    def find(selector):
        return WebDriverWait(webkit, 60).until(lambda _: webkit.find_element("css selector", selector))

    (path := tmp_path / "report.html").write_text(render_html(crowded_runs), encoding="utf-8")
    webkit.set_window_size(1200, 900)
    webkit.get(path.as_uri())
    find(f"{SHOWN} .key li")
    assert faults(webkit.execute_script(CHECKS)) == {}
    assert "slower (+10.0%)" in find(f"{SHOWN} .steps .proven").text

    Select(find(f"{SHOWN} .benchmark")).select_by_visible_text(LAST)
    (other := tmp_path / "phone.html").write_text(
        '<iframe src="report.html" width="390" height="800"></iframe>'
    )
    webkit.get(other.as_uri())
    webkit.switch_to.frame(0)
    find(f"{SHOWN} .key li")
    assert faults(webkit.execute_script(CHECKS)) == {}

    webkit.switch_to.default_content()
    webkit.back()
    find(f"{TREND} .main-svg")
    assert Select(find(f"{SHOWN} .benchmark")).first_selected_option.text == LAST
    find(TREND).send_keys(Keys.ARROW_RIGHT)
    assert find(f"{TREND} + .readout").get_property("textContent").startswith("6.5 ms per call")
