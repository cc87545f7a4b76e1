from pytest_mlx.hardware.info import HardwareInfo
from pytest_mlx.report.page import render_html
from pytest_mlx.report.page.figures import ChangesPlot
from pytest_mlx.results.records import Against, Change, Result, Run
from pytest_mlx.results.upgrade import upgrade

BASE = Against("a" * 40, seconds=1.0, ratios=(1.0,) * 4)


def result(name, verdict, estimate, low, high, against=BASE):
    change = Change(estimate, low, high, 0.05, 1.0, 4)
    return upgrade(Result(name, 1 + estimate, verdict=verdict, change=change, against=against))


def run(*results):
    return Run(HardwareInfo("M1", 16, 68, 8), results, time="2026-01-01T00:00:00+00:00")


def test_each_paired_change_is_drawn_in_its_place():
    found = run(
        result("same", "same", 0.0, -0.02, 0.01),
        result("<b>slow</b>", "slower", 0.2, 0.1, 0.25),
        result("wild", "inconclusive", -0.1, -1.0, 50.0),
        result("by history", "same", 0.0, -0.02, 0.01, against=None),
        Result("new", 1.0, verdict="new", against=Against()),
    )
    plot = ChangesPlot(found)
    assert [one.verdict for one, _ in plot.rows] == ["slower", "same", "inconclusive"]
    assert 0 < plot.place(-0.1) < plot.place(0) == 50 < plot.place(0.05) < plot.place(0.2) < 100
    assert (plot.place(-1), plot.place(50)) == (0, 100)

    page = render_html([found])
    assert page.count('<div class="estimate"') == 3
    assert "<b>slow" not in page
    assert "--mlx-against-time" in page


def test_a_run_against_the_history_has_no_such_plot():
    assert "Time against the base" not in render_html([run(result("a", "same", 0, 0, 0, against=None))])
