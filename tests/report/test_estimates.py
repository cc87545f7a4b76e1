"""Estimates, advice and outputs on the page, and a history that mixes estimates, counts and times."""

import csv
import json
from dataclasses import replace

import pytest

from pytest_mlx.cli import main
from pytest_mlx.counting.work import METAL, Advice, Estimate, Speed
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.machine import ESTIMATED
from pytest_mlx.results.history import file_name
from pytest_mlx.results.records import Against, Change, Finding
from pytest_mlx.results.result_file import dump_run
from pytest_mlx.results.sources import load_runs
from tests.judge.series import ID, MAC, matmuls, result, run
from tests.report.test_page import SHOWN, traces
from tests.report.test_page_use import CHECKS, PHONE, faults

GIB = 2**30
NAME = "M3 Max 40-core 64GB"
LINUX = HardwareInfo("Unknown", 8, None, None, backend="cpu", processor="Xeon")
NOT_A_MAC = replace(MAC, model=ESTIMATED, simulated=True)
ESTIMATE = Estimate(
    NAME,
    52 * GIB,
    seconds=12.0,
    seconds_range=(9.6, 15.0),
    rates={"<b>decode": 8.0},
    unit="tokens",
    rate_ranges={"<b>decode": (6.4, 10.0)},
    memory_bytes=44 * GIB,
    fits=True,
    chips={"M1": Speed(70.0, {"<b>decode": 1.4}), "M2 Ultra": Speed(6.0, {"<b>decode": 16.0}, 64)},
)
either_screen = pytest.mark.parametrize("settings", [{"color_scheme": "dark"}, PHONE], ids=["desk", "phone"])


def estimated(products=1, found=ESTIMATE):
    work = matmuls(products, weights=METAL._replace(name=NAME), estimate=replace(found, chips={}))
    return result(None, device="cpu", work=work, estimate=found)


def words(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


@pytest.fixture
def read_page(open_page, settings):
    def read(one, hardware=MAC):
        page = open_page([run(1, one, hardware=hardware)], **settings)
        assert faults(page.evaluate(f"() => {{ {CHECKS} }}")) == {}
        return page

    return read


@either_screen
def test_an_estimate_has_its_ranges_its_memory_and_the_chip_table(read_page):
    page = read_page(estimated(), NOT_A_MAC)
    assert words(page.locator(".estimated .figures div")) == [
        "Estimated time 12.0 s 9.60 s to 15.0 s",
        "Estimated <b>decode 8.00 tokens/s 6.40 to 10.0",
        "Estimated memory 44.0 of 52.0 GB fits",
    ]
    assert words(page.locator(".estimated tbody tr")) == [
        "M1 70.0 s 1.40 no",
        "M2 Ultra 6.00 s 16.0 from 64 GB",
    ]
    assert page.inner_text("h2").endswith("(estimated)")
    assert page.locator('[data-chart="trend"]:visible').count() == 0


@either_screen
def test_what_does_not_fit_names_a_mac_that_it_does(read_page):
    large = replace(ESTIMATE, memory_bytes=60 * GIB, fits=False, smallest_mac="M2 Max 38-core 96GB")
    page = read_page(estimated(found=large), NOT_A_MAC)
    assert page.inner_text(".estimated .bad") == "60.0 of 52.0 GB"
    assert "does not fit; the smallest Mac that it fits is the M2 Max" in page.inner_text(".estimated")


@either_screen
def test_a_mac_shows_the_estimate_beside_its_time_and_draws_only_the_time(read_page):
    page = read_page(result(13.2, work=matmuls(1), estimate=replace(ESTIMATE, chips={}, rates={})))
    assert words(page.locator(".estimated .figures div"))[:2] == [
        "Estimated time 12.0 s 9.60 s to 15.0 s",
        "Measured time 13.2 s 1.10 times the estimate",
    ]
    assert traces(page, "trend")["runs"]["y"] == [13.2]


@either_screen
def test_the_three_largest_savings_are_advised(read_page):
    advice = [Advice("wait", f"model.py:{line}", "<b>drop the wait", 1 / line) for line in (2, 4, 5, 10)]
    shown = words(read_page(result(advice=tuple(advice))).locator(".advice li"))
    assert [text.partition(" ")[0] for text in shown] == ["model.py:2", "model.py:4", "model.py:5"]
    assert all(part in shown[0] for part in ("50%", "<b>drop the wait"))


@either_screen
@pytest.mark.parametrize(("verdict", "kind"), [("changed", "caution"), ("broken", "bad")])
def test_a_faster_benchmark_with_another_output_is_no_good_news(read_page, verdict, kind):
    change = Change(-0.5, -0.55, -0.45, 0.05, 2.0, 4)
    findings = (Finding("time", "faster", 1.0, 2.0, change), Finding("output", verdict, fails=kind == "bad"))
    keys = {"verdict": "faster", "change": change, "output_verdict": verdict}
    page = read_page(result(against=Against("a" * 40), findings=findings, **keys))
    assert page.inner_text(f".problem .{kind}") == f"{verdict.capitalize()} output"
    assert page.locator(f".wide .{kind}, .results tr.{kind}").count() == 2
    style = "(element, name) => getComputedStyle(element)[name]"
    mark = page.locator(".changes .estimate").evaluate(style, "backgroundColor")
    assert mark == page.locator(f".problem .{kind}").evaluate(style, "color")


@pytest.fixture
def history(tmp_path):
    """Two commits on one runner, each estimated, counted for Metal and timed. The second has more work."""
    folder = tmp_path / "history"
    folder.mkdir()
    for commit in (1, 2):
        kinds = [
            (estimated(100 * commit), NOT_A_MAC),
            (result(None, device="cpu", work=matmuls(10 * commit, weights=METAL)), LINUX),
            (result(commit, device="cpu", work=matmuls(commit)), LINUX),
        ]
        for hour, (one, hardware) in enumerate(kinds, 3 * commit):
            saved = replace(run(hour, one, hardware=hardware), commit=f"c{commit}")
            (folder / file_name(saved)).write_text(dump_run(saved))
    return folder


def test_history_keeps_each_kind_of_run_apart(history, capsys):
    assert main(["history", str(history)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.rpartition(", ")[2] for line in lines[::4]] == ["estimated", "counted for Metal", "cpu"]
    assert ["12.0 s" in line and "(estimated)" in line for line in lines[2::4]] == [True, False, False]
    added = [line.partition("c1..c2: ")[2].partition(" (")[0] for line in lines[3::4]]
    assert added == ["100 more Matmul", "10 more Matmul", "1 more Matmul"]


def test_the_page_draws_each_kind_of_run_by_itself(history, open_page):
    page = open_page(load_runs([history], pytest.fail))
    labels = page.locator("#machine option").all_inner_texts()
    assert [label.rpartition(", ")[2] for label in labels] == ["cpu", "counted for Metal", "estimated"]
    assert traces(page, "trend")["runs"]["y"] == [1, 2]
    assert page.locator("#fleet").count() == 0
    page.select_option("#machine", index=1)
    assert traces(page, "work")["estimated cost"]["y"] == [
        1,
        pytest.approx(METAL.of_work(matmuls(20)) / METAL.of_work(matmuls(10))),
    ]
    page.select_option("#machine", index=2)
    assert len(traces(page, "work")["estimated cost"]["y"]) == 2
    assert page.locator(f'{SHOWN} [data-chart="trend"]:visible').count() == 0


def test_compare_takes_the_runs_of_the_same_kind(history, capsys):
    for path, added in zip(sorted(history.iterdir())[3:], (100, 10, 1), strict=True):
        assert main(["compare", str(history), str(path)]) == 1
        assert f" {added} more Matmul" in capsys.readouterr().out


def test_an_export_says_what_is_estimated(history, capsys):
    assert main(["export", str(history), "--format=csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["work_machine"] for row in rows[::2]] == [NAME, "Metal", ""]
    assert {name: cell for name, cell in rows[0].items() if cell and name.startswith("estimated")} == {
        "estimated_peak_memory_bytes": str(10**8),
        "estimated_machine": NAME,
        "estimated_memory_bytes": str(44 * GIB),
        "estimated_limit_bytes": str(52 * GIB),
        "estimated_fits": "True",
        "estimated_seconds": "12.0",
        "estimated_seconds_low": "9.6",
        "estimated_seconds_high": "15.0",
        "estimated_rate_<b>decode": "8.0",
    }
    assert (rows[0]["seconds"], rows[0]["peak_memory_bytes"]) == ("", "")

    assert main(["export", str(history), "--format=bencher"]) == 2
    assert "counted for Metal" in capsys.readouterr().err
    names = []
    for path in sorted(history.iterdir())[:3]:
        assert main(["export", str(path), "--format=bencher"]) == 0
        names += json.loads(capsys.readouterr().out)
    assert names == [f"{ID}, estimated for {NAME}", f"{ID}, counted for Metal", ID]
