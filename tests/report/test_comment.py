import re
from dataclasses import replace

import pytest

from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.markdown import Runner, render_comment, render_markdown
from pytest_mlx.report.outputs import annotations
from pytest_mlx.report.page import render_html
from pytest_mlx.report.terminal import summary_lines
from pytest_mlx.results.records import Against, Cause, Change, Finding, Result
from tests.report.conftest import AWKWARD_NAMES, stored
from tests.report.test_markdown import OUR_TAGS, parsed, rows


def comment(*runners):
    return render_comment(runners, "abc", "https://example.invalid/run")


def test_changes_come_first_with_their_cause_and_the_rest_is_folded(run, other_machine):
    faster = {
        "verdict": "faster",
        "change": Change(-0.5, -0.6, -0.4, 0.05, 0.02, 4),
        "against": Against("base"),
    }
    rate = stored("test_generate::decode", 0.01, rate_of="test_generate", unit="tokens", **faster)
    cause = Cause(
        "work", "model.py", 7, "step", "40% more work", "x = x @ x", "new: 1 Matmul", "src/model.py"
    )
    more = stored("test_step", None, "gpu", "failed", work_verdict="more", work_change=0.4, causes=(cause,))
    first = replace(run, results=(*run.results[:2], rate, more))
    page = parsed(comment(Runner("b", "0", other_machine), Runner("a", "1", first)))
    assert page.findtext("h2") == "MLX benchmarks: 1 regression, 1 faster, 3 same on 2 runners"
    assert rows(page)[:2] == [
        ["test_step", "", "", "+40.0%", "more work, failed"],
        ["test_generate::decode", "50.0 tokens/s", "-50.0% (-60.0% to -40.0%)", "", "faster"],
    ]
    assert [text.strip() for text in page.find("ul/li").itertext() if text.strip()][-5:] == [
        "src/model.py:7",
        ", in",
        "step",
        ": 40% more work (new: 1 Matmul)",
        "x = x @ x",
    ]
    assert [len(rows(folded)) for folded in page.iter("details")] == [2, 1]


def test_what_was_not_compared_is_named_above_the_rest_in_every_report(run):
    raised = Result(
        "test_broken",
        None,
        outcome="failed",
        findings=(Finding("error", "raised", fails=True, details=("ValueError: shapes",)),),
    )
    unknown = Result("test_varies", None, findings=(Finding("work", "unknown", why="varies"),))
    skipped = Finding("gate", "skipped", name="test_skipped", details=("flaky",))
    run = replace(
        run, results=(run.results[5], raised, unknown), vanished=("test_dropped",), findings=(skipped,)
    )
    text = comment(Runner("a", "1", run))
    assert "MLX benchmarks: 1 failed, 1 not compared, 1 new, 1 skipped, 1 dropped" in text
    page = render_html([run]).partition("<main>")[2]
    for report in (text, render_markdown([run]), page, "\n".join([*annotations(run), "test_steady"])):
        for words in (
            "test_broken",
            "ValueError: shapes",
            "test_varies",
            "test_skipped",
            "flaky",
            "test_dropped",
        ):
            assert report.index(words) < report.index("test_steady")
    terminal = "\n".join(line for line, _ in summary_lines(run, 80, verbose=False))
    assert terminal.index("test_varies") < terminal.index("test_dropped") < terminal.index("test_steady")


@pytest.mark.parametrize("status", ["1", "2", "stopped", "unreadable"])
def test_a_runner_that_failed_is_not_passed_over(other_machine, status):
    text = comment(Runner("broken", status, other_machine))
    assert "1 runner failed" in text
    assert "`broken`" in text


def test_names_and_causes_stay_text(awkward_run):
    results = []
    for result, name in zip(awkward_run.results, AWKWARD_NAMES, strict=True):
        cause = Cause("work", name, 1, name, name, f"{name} @team", name)
        finding = Finding("work", name, causes=(cause,), fails=True, details=(f"{name} @team #12",))
        results.append(replace(result, findings=(finding,)))
    hardware = replace(awkward_run.hardware, chip_name="M1 @team <b>")
    text = comment(Runner("@team", "2", replace(awkward_run, results=tuple(results), hardware=hardware)))
    page = parsed(text)
    assert [row[0] for row in rows(page)] == [one_line(result.id) for result in results]
    assert [element.tag for element in page.iter() if element.tag not in OUR_TAGS] == ["a"]
    prose = [(element.tail or "") + (element.text or "") * (element.tag != "code") for element in page.iter()]
    assert not re.search(r"@\w|#\d", " ".join(prose))


@pytest.mark.parametrize("runners", [1, 300])
def test_it_fits_githubs_limit_and_keeps_the_regression(run, runners):
    many = [stored(f"test_{'x' * 900}[{number}]", 1.0, verdict="same") for number in range(900)]
    steady = [Runner("a", "0", replace(run, results=tuple(many[at::runners]))) for at in range(runners)]
    text = comment(*steady, Runner("b", "1", run))
    assert 60_000 < len(text) < 65_500
    assert "test_slowed" in text
    assert "to fit the size limit" in text
    assert text.count("<details>") == text.count("</details>")
