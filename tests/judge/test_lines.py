import random

import pytest

from pytest_mlx.counting.work import LineWork, Work
from pytest_mlx.judge import lines
from pytest_mlx.judge.work import Weights, compare_work
from pytest_mlx.profiling.profile import FunctionTime
from pytest_mlx.report.wording import plain, worded
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Change, Finding, Result

WEIGHTS = Weights(1e9, 1e9, 1e-6, 1e-5, 0, 1e-5)


def line(source, size=1000, function="f", kind="Add", **more):
    return LineWork(function, source, 1, 0, size * 1000, kinds={kind: 1}, **more)


def work(*body, first=1, path="m.py"):
    return Work(
        operations=sum(one.operations for one in body),
        bytes=sum(one.bytes for one in body),
        by_line={f"{path}:{number}": one for number, one in enumerate(body, first)},
        repeatable=True,
    )


def in_words(found):
    return worded(Result("test", None, findings=(Finding("note", "", causes=found),))).causes


def causes(before, after):
    finding = compare_work(
        [Measurement("test", 0, work=after)], [Measurement("test", 0, work=before)], WEIGHTS, 0.05
    )
    return in_words(lines.work_causes(finding, WEIGHTS))


def test_code_that_has_only_moved_or_been_reworded_shows_no_difference():
    rng = random.Random(0)
    for _ in range(200):
        body = [line(rng.choice("abc"), rng.randint(1, 4), rng.choice("fg")) for _ in range(8)]
        rename = rng.choice([{}, {"function": "h"}, {"source": "renamed"}])
        moved = [one._replace(**rename) for one in rng.sample(body, len(body))]
        changes = lines.match_lines(work(*body), work(*moved, first=40, path=rng.choice(["m.py", "n.py"])))
        assert len(changes) == len(body)
        assert all(change.before.bytes == change.after.bytes for change in changes)


def test_a_new_line_is_named_with_its_share_and_its_operations():
    old = [line("a = f(x)", 600), line("b = g(a)", 400)]
    new = line("inverse = mx.argsort(order)", 170, kind="ArgSort")
    assert plain(causes(work(*old), work(old[0], new, old[1], first=214))) == [
        "  17% more work at m.py:215, in f",
        "      inverse = mx.argsort(order)      new: 1 ArgSort",
    ]
    (saving,) = causes(work(old[0], new, old[1]), work(*old))
    assert (saving.amount, saving.detail) == ("14% less work", "gone: 1 ArgSort")


def test_an_edited_line_is_charged_only_with_its_growth():
    (cause,) = causes(work(line("y = x @ weights")), work(line("y = x @ wider_weights", 1500)))
    assert (cause.amount, cause.detail) == ("49% more work", "1.50 times the bytes")


def test_a_promotion_names_the_first_line_and_not_the_costliest():
    def model(*dtypes, size):
        texts = zip(("norm(x)", "x * scale", "x @ w"), (10, 20, size), (3, 1, 2), dtypes, strict=True)
        return work(
            *(line(text, n, result_dtype=dtype, result_order=order) for text, n, order, dtype in texts)
        )

    found = causes(model(*["bfloat16"] * 3, size=1000), model(*["float32"] * 3, size=3000))
    assert [(cause.kind, cause.source) for cause in found] == [("promotion", "x * scale"), ("work", "x @ w")]


def test_a_backward_pass_comes_after_the_line_that_it_mirrors():
    before = work(line("grad(f)(x)", 100, backward=True))
    found = causes(before, work(line("grad(f)(x)", 900, backward=True), line("y = exp(x)", 50)))
    assert [cause.function for cause in found] == ["f", "f (backward pass)"]


@pytest.mark.parametrize(("order", "number"), [("pqp", 1), ("qpp", 3), ("pqrp", 1)])
def test_of_two_twin_lines_the_added_one_is_blamed(order, number):
    old = order[1:] if number == 1 else order[:-1]
    (cause,) = causes(work(*(line(text) for text in old), first=2), work(*(line(text) for text in order)))
    assert (cause.line, cause.detail) == (number, "new: 1 Add")


def test_a_count_from_before_lines_were_stored_names_none():
    assert causes(Work(operations=1, bytes=5, repeatable=True), work(line("a"))) == ()


def test_only_functions_that_explain_the_slowdown_are_named():
    before = [FunctionTime("a.py", 1, "steady", 0.010), FunctionTime("a.py", 9, "moved", 0.004)]
    after = [
        FunctionTime("a.py", 3, "steady", 0.0101),
        FunctionTime("b.py", 1, "moved", 0.004),
        FunctionTime("a.py", 20, "table", 0.005),
    ]
    now, base = ([Measurement("test", 0, functions=functions)] for functions in (after, before))
    (cause,) = in_words(lines.python_causes(now, base, Change(0.5, 0.4, 0.6, 0.05, 0.01, 4)))
    assert (cause.function, cause.amount) == ("table", "up to 5.00 ms more Python")
