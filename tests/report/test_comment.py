import re
from dataclasses import replace

import pytest

from pytest_mlx.counting.work import FIGURES, Work
from pytest_mlx.report.comment import Runner, render_comment
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.records import Cause, Change, Result
from tests.report.conftest import AWKWARD_NAMES
from tests.report.test_markdown import OUR_TAGS, parsed, rows


def comment(*runners):
    return render_comment(runners, "abc", "https://example.invalid/run")


def test_changes_come_first_with_their_cause_and_the_rest_is_folded(run, other_machine):
    rate = Result("test_generate::decode", 0.01, rate_of="test_generate", unit="tokens", verdict="faster")
    rate = replace(rate, change=Change(-0.5, -0.6, -0.4, 0.05, 0.02, 4))
    slowed = replace(run.results[-1], work_verdict="more", work_change=0.4, work_reason="1 more Matmul")
    slowed = replace(slowed, memory_verdict="larger", peak_memory_bytes=2048, memory_reason="the peak grew")
    cause = Cause(
        "work", "model.py", 7, "step", "40% more work", "x = x @ x", "new: 1 Matmul", "src/model.py"
    )
    slowed = replace(slowed, causes=(cause,), input_memory_bytes=2**30)
    first = replace(run, results=(*run.results[:2], rate, slowed))
    page = parsed(comment(Runner("a", "1", first), Runner("b", "0", other_machine)))
    assert page.findtext("h2") == "MLX benchmarks: 1 regression, 1 faster, 3 same on 2 runners"
    assert [row[1:] for row in rows(page)[:2]] == [
        [
            "slower, more work, larger memory, failed",
            "2.00 ms",
            "3.00 ms",
            "+50.0% (+40.0% to +60.0%)",
            "more, +40.0%",
            "larger: peak 2 KiB, input 1 GiB",
        ],
        ["faster", "50.0 tokens/s", "100.0 tokens/s", "-50.0% (-60.0% to -40.0%)", "", ""],
    ]
    assert [text.strip() for text in page.find("ul/li").itertext() if text.strip()] == [
        slowed.id,
        "src/model.py:7",
        ", in",
        "step",
        ": 40% more work (new: 1 Matmul)",
        "x = x @ x",
        "1 more Matmul",
        "the peak grew",
    ]
    assert [len(rows(folded)) for folded in page.iter("details")] == [2, 1]


def test_a_count_says_what_it_could_not_judge(run):
    def counted(name, verdict, compared=()):
        return Result(
            name, None, work=Work(9), work_verdict=verdict, work_compared=compared, memory_verdict="same"
        )

    results = counted("whole", "same", FIGURES), counted("part", "same", FIGURES[:1]), counted("varies", None)
    page = parsed(comment(Runner("a", "0", replace(run, results=results))))
    assert rows(page) == [
        ["varies", "inconclusive", "unknown", "same"],
        ["whole", "same", "same", "same"],
        ["part", "same", "same (partly counted)", "same"],
    ]
    assert [summary.text for summary in page.iter("summary")] == ["1 inconclusive", "2 same"]


@pytest.mark.parametrize("status", ["1", "2", "stopped", "unreadable"])
def test_a_runner_that_failed_is_not_passed_over(other_machine, status):
    text = comment(Runner("broken", status, other_machine))
    assert "1 runner failed" in text
    assert "`broken`" in text


def test_names_and_causes_stay_text(awkward_run):
    results = [replace(result, work_reason=f"{result.id} @team #12") for result in awkward_run.results]
    causes = [Cause("work", name, 1, name, name, f"{name} @team", name) for name in AWKWARD_NAMES]
    results = [replace(result, causes=(cause,)) for result, cause in zip(results, causes, strict=True)]
    hardware = replace(awkward_run.hardware, chip_name="M1 @team <b>")
    text = comment(Runner("@team", "2", replace(awkward_run, results=tuple(results), hardware=hardware)))
    page = parsed(text)
    assert [row[0] for row in rows(page)] == [one_line(result.id) for result in results]
    assert [element.tag for element in page.iter() if element.tag not in OUR_TAGS] == ["a"]
    prose = [(element.tail or "") + (element.text or "") * (element.tag != "code") for element in page.iter()]
    assert not re.search(r"@\w|#\d", " ".join(prose))


@pytest.mark.parametrize("runners", [1, 300])
def test_it_fits_githubs_limit_and_keeps_the_regression(run, runners):
    many = [Result(f"test_{'x' * 900}[{number}]", 1.0, verdict="same") for number in range(900)]
    steady = [Runner("a", "0", replace(run, results=tuple(many[at::runners]))) for at in range(runners)]
    text = comment(*steady, Runner("b", "1", run))
    assert 60_000 < len(text) < 65_500
    assert "test_slowed" in text
    assert "more results do not fit" in text
    assert text.count("<details>") == text.count("</details>")
