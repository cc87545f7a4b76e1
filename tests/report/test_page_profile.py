"""A profile on the page, from made-up figures."""

import re
from dataclasses import replace

import pytest

from pytest_mlx.counting.work import LineWork, Site, Work
from pytest_mlx.profiling.profile import Profile, Stack
from pytest_mlx.report.formatting import duration, percent, signed_percent
from pytest_mlx.report.page.figures import flame_boxes
from pytest_mlx.report.summary import summarize
from pytest_mlx.results.records import Against, Cause, Change, Finding, Result
from tests.report.test_page_use import CHECKS, PHONE, faults

GELU, DOWN = "h = nn.gelu(self.up(h))", "y = self.down(h)  # <b>"
SOFTMAX, SORTED = "y = mx.softmax(y, axis=-1)", "y = mx.softmax(mx.sort(y), axis=-1)"


def profile(first_line, *lines):
    """Each line is its text, its milliseconds and its role."""
    texts = list(dict.fromkeys(text for text, _, _ in lines))
    frames = [
        Site("net/model.py", line, "Block.__call__", text) for line, text in enumerate(texts, first_line)
    ]
    stacks = tuple(Stack((0, 1 + texts.index(text)), "mlp", 1, ms / 1e3, role) for text, ms, role in lines)
    caller = Site("net/model.py", first_line + 13, "Net.__call__", "x = layer(x)")
    seconds = sum(stack.seconds for stack in stacks)
    return Profile(-1e-20, 0.001, seconds, frames=(caller, *frames), stacks=stacks)


@pytest.fixture
def regressed():
    """One line has more work. The base has its lines elsewhere, and was profiled on a busier machine."""
    now = profile(14, (GELU, 2, ""), (GELU, 2, "compiled"), (DOWN, 3, ""), (SORTED, 1, ""))
    base = profile(4, (GELU, 5, ""), (GELU, 5, "compiled"), (DOWN, 9, ""), (SOFTMAX, 1, ""))
    cause = Cause("work", "net/model.py", 16, "Block.__call__", "56% more work", SORTED, size=0.56)
    change = Change(0.1, -0.2, 0.5, 0.05, 0.008, 4)
    findings = (
        Finding("time", "inconclusive", 0.009, 0.008, change),
        Finding("work", "more", 1.56, 1.0, causes=(cause,), fails=True),
    )
    return Result(
        "test_net.py::test_forward[dtype0]",
        0.009,
        "gpu",
        "failed",
        test="test_net.py::test_forward",
        parameters={"dtype": "float16"},
        peak_memory_bytes=2**20,
        total_memory_bytes=2**30,
        work=Work(by_line={"net/model.py:14": LineWork("Block.__call__", GELU, dtypes=("float16",))}),
        profile=now,
        against=Against("a" * 40, profile=base),
        findings=findings,
        verdict="inconclusive",
        change=change,
    )


@pytest.mark.parametrize("settings", [{"color_scheme": "dark"}, PHONE], ids=["dark desk", "phone"])
def test_the_graph_and_the_table_agree_and_can_be_read(open_page, run, regressed, settings):
    page = open_page([replace(run, results=(regressed,))], **settings)
    assert faults(page.evaluate(f"() => {{ {CHECKS} }}")) == {}
    labels = page.locator(".boxes button").all_inner_texts()
    assert labels[2:] == [f"14: {GELU}", f"15: {DOWN}", f"16: {SORTED}"]
    assert page.locator(".profile td.line").all_inner_texts() == [f"net/model.py:{n}" for n in (14, 15, 16)]
    first = page.locator(".profile tbody tr").first.locator("td").all_inner_texts()
    assert first[:3] == ["4.00 ms", "44%", "float16"]
    assert page.inner_text(".profile summary") == "Profile of test_forward[float16]"
    assert not re.search(r"-0\.0|0\.0000", page.inner_text(".profile"))


def test_only_a_line_that_the_count_names_has_a_colour(open_page, run, regressed):
    page = open_page([replace(run, results=(regressed,))])
    colours = page.locator(".boxes button").evaluate_all(
        "boxes => boxes.map((box) => getComputedStyle(box).backgroundColor)"
    )
    assert [colour == colours[0] for colour in colours] == [True, True, True, True, False]
    assert page.locator(".boxes .more").all_inner_texts() == [f"16: {SORTED}"]
    assert not any(box.change for box in flame_boxes(replace(regressed, findings=regressed.findings[:1])))


@pytest.mark.parametrize(("output", "colour"), [("same", "less"), ("changed", ""), ("broken", "")])
def test_less_work_is_green_only_while_the_output_stands(regressed, output, colour):
    work = regressed.findings[1]
    saving = replace(work, status="less", causes=(replace(work.causes[0], size=-0.5),))
    assert flame_boxes(replace(regressed, findings=(saving,), output_verdict=output))[-1].change == colour


def test_a_line_that_has_moved_or_been_edited_stays_itself(regressed):
    shares = [re.search("in the base, (.*)", box.details)[1] for box in flame_boxes(regressed)[1:]]
    assert shares == ["100%", "50%", "45%", "5.0%"]
    longer = profile(14, (GELU, 4, ""), (DOWN, 3, ""), (SOFTMAX, 2, ""), ("z = mx.cumsum(z)", 1, ""))
    assert "in the base, none" in flame_boxes(replace(regressed, profile=longer))[-1].details


def test_a_tap_shows_a_lines_figures_and_zooms_to_it(open_page, run, regressed):
    page = open_page([replace(run, results=(regressed,))], **PHONE)
    whole, *_, narrow = page.locator(".boxes button").all()
    narrow.tap()
    assert page.inner_text(".chosen").splitlines() == [
        "net/model.py:16, in Block.__call__",
        SORTED,
        "1.00 ms, 12% of all lines; in the base, 5.0%",
        "Counted: 56% more work",
    ]
    assert narrow.bounding_box()["width"] == pytest.approx(whole.bounding_box()["width"], abs=1)
    assert page.locator(".boxes button:visible").count() == 3
    whole.tap()
    assert page.locator(".boxes button:visible").count() == 5


def test_the_keyboard_reaches_every_line(open_page, run, regressed):
    page = open_page([replace(run, results=(regressed,))])
    page.focus(".profile summary")
    read = []
    for key in ("Tab", "ArrowDown", "ArrowDown", "Enter", "ArrowRight", "ArrowRight", "ArrowLeft", "ArrowUp"):
        page.keyboard.press(key)
        assert page.inner_text(".chosen") == page.get_attribute(":focus", "title")
        read.append(page.inner_text(":focus").partition(":")[0])
    assert read == ["all lines", "27", "14", "14", "15", "16", "15", "27"]
    page.keyboard.press("Tab")
    assert page.locator(".boxes :focus").count() == 0


def test_a_backward_pass_lies_under_its_line(regressed):
    trained = replace(regressed, profile=profile(14, (GELU, 1, ""), (GELU, 3, "backward")), against=None)
    line, backward = flame_boxes(trained)[2:]
    assert (line.width, backward.width, backward.depth, backward.label) == (1, 0.75, 3, "14: backward pass")


def test_the_first_screen_has_one_number_of_inconclusive_benchmarks(open_page, run, regressed):
    unsure = replace(regressed, id="test_other", test=None, outcome="passed", findings=regressed.findings[:1])
    page = open_page([replace(run, results=(regressed, unsure))])
    assert page.inner_text(".figures .wide dd") == "1 regression, 1 inconclusive"
    assert page.inner_text(".changes").count("inconclusive") == 1
    assert "more work (+56.0%); time +10.0%" in page.inner_text(".changes")


def test_the_note_counts_an_inconclusive_benchmark_that_has_no_interval(run, regressed):
    unsure = replace(regressed, outcome="passed", findings=regressed.findings[:1])
    unbounded = replace(unsure, id="test_other", change=None, findings=(Finding("time", "inconclusive"),))
    found = summarize(replace(run, results=(unsure, unbounded)))
    assert found.headline == "2 inconclusive"
    assert "2 benchmarks stayed inconclusive: a slowdown of any size" in " ".join(found.notes)


def test_a_changed_output_is_a_warning_even_if_it_is_faster(open_page, run, regressed):
    findings = (replace(regressed.findings[0], status="faster"),)
    changed = replace(
        regressed, outcome="passed", verdict="faster", findings=findings, output_verdict="changed"
    )
    page = open_page([replace(run, results=(changed,))])
    assert page.inner_text(".changes .caution") == "changed output"
    assert page.locator(".results tr.caution").count() == 1


def test_no_figure_is_a_negative_zero():
    assert [duration(-1e-20), percent(-1e-20), signed_percent(-1e-6)] == ["0 ns", "0.0%", "+0.0%"]
