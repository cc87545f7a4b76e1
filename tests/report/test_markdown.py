from dataclasses import replace
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.report.summary import best_bandwidth
from pytest_mlx.results.records import Finding, Requirements, Result, Run
from tests.report.conftest import stored

FAILS = (Finding("time", "slower", fails=True),)
OUR_TAGS = {
    "body",
    "blockquote",
    "h2",
    "h3",
    "p",
    "strong",
    "ul",
    "li",
    "code",
    "br",
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
}


def rendered(run):
    return parsed(render_markdown([run]))


def parsed(markdown):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    return ElementTree.fromstring(f"<body>{html.replace('<br>', '<br/>')}</body>")


def rows(page):
    return [["".join(cell.itertext()) for cell in row] for row in page.findall(".//tbody/tr")]


def test_hardware_then_regressions_then_figures(run):
    text = render_markdown([run])
    landmarks = [
        "M3 Max, 40 GPU cores",
        "1 regression, 1 new",
        "test_slowed",
        "0.32.4",
        "| Benchmark",
    ]
    places = [text.index(landmark) for landmark in landmarks]
    assert places == sorted(places)
    table = {row[0]: " ".join(row) for row in rows(rendered(run))}
    assert len(table) == len(run.results)
    assert "GB/s 88" in table["test_bandwidth[triad]"]
    assert "+50" in table["tests/test_model.py::test_slowed"]


def test_with_no_peak_there_is_no_share(run):
    results = tuple(replace(one, efficiency=None, peak_bandwidth_gbs=None) for one in run.results)
    assert "peak" not in render_markdown([replace(run, results=results)]).lower()


def test_an_impossible_rate_is_not_the_best(run):
    wrong = replace(run.results[0], bandwidth_gbs=900, efficiency=2.25, outcome="failed", findings=FAILS)
    assert best_bandwidth(replace(run, results=(wrong, *run.results[1:]))).bandwidth_gbs == 352


def test_a_rate_within_the_suites_margin_stays_the_best_when_a_gate_fails_it(run):
    best = replace(run.results[0], bandwidth_gbs=408, efficiency=1.02, outcome="failed", findings=FAILS)
    assert best_bandwidth(replace(run, results=(best, *run.results[1:]))) == best


def test_what_weakens_the_figures_is_said(run):
    hardware = replace(run.hardware, min_bandwidth_gbs=300, simulated=True, power_source="battery")
    unsure = stored("test_hot", 1.0, verdict="inconclusive", reason="the machine was slow")
    text = render_markdown(
        [replace(run, hardware=hardware, results=(unsure,), complete=False, vanished=("test_old",))]
    )
    for words in (
        "bin is uncertain",
        "is simulated",
        "on battery",
        "cut off",
        "machine was slow",
        "`test_old`",
    ):
        assert words in text


def test_a_run_without_benchmarks(run):
    text = render_markdown([replace(run, results=(), requirements=Requirements(("a",), ("b", "c")))])
    assert "No benchmark was timed" in text
    assert "1 ran, 2 skipped" in text


def test_names_stay_text(awkward_run):
    page = rendered(awkward_run)
    names = [one_line(result.id) for result in awkward_run.results]
    assert [row[0] for row in rows(page)] == names
    assert [item.find("code").text for item in page.iter("li")] == names
    assert {element.tag for element in page.iter()} <= OUR_TAGS


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("`|\\<>&*_[]()!#;~\n\ra", min_size=1, max_size=8))
def test_any_name_comes_back_from_its_cell(name):
    page = rendered(Run(HardwareInfo("M1", 8, 68.25, 8), (stored(name, 1.0, verdict="new"),)))
    ((first, _, last),) = rows(page)
    assert (first, last) == (one_line(name).strip(), "new")


def test_a_size_limit_keeps_the_regressions(run):
    many = tuple(Result(f"test_größe[{number}]", 1.0) for number in range(500))
    text = render_markdown([replace(run, results=(*many, *run.results))], max_bytes=4000)
    assert 3900 < len(text.encode()) <= 4000
    assert "test_slowed" in text
    assert text.endswith("to fit the size limit._\n\n")
