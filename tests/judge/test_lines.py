import random

from pytest_mlx.judge import lines
from pytest_mlx.judge.work import Weights, WorkChange
from pytest_mlx.counting.work import LineWork, Work
from pytest_mlx.profiling.profile import FunctionTime
from pytest_mlx.report import line_text

WEIGHTS = Weights(1e9, 1e9, 1e-6, 1e-5)


def line(source, size=1000, function="f", kind="Add", **more):
    return LineWork(function, source, 1, 0, size * 1000, kinds={kind: 1}, **more)


def work(*body, first=1, path="m.py", calls=1):
    return Work(
        operations=calls * sum(one.operations for one in body),
        bytes=calls * sum(one.bytes for one in body),
        by_line={f"{path}:{number}": one for number, one in enumerate(body, first)},
        repeatable=True,
    )


def causes(before, after):
    return line_text.work_causes(WorkChange(after, before, WEIGHTS, 0.05))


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
    assert line_text.describe_causes(causes(work(*old), work(old[0], new, old[1], first=214))) == [
        "17% more work at m.py:215, in f",
        "    inverse = mx.argsort(order)      new: 1 ArgSort",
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


def test_parts_of_long_calls_are_scaled_to_the_whole():
    before = work(line("layer(x)"), calls=10)
    (cause,) = causes(before, work(line("layer(x)"), line("y = exp(x)", 200), calls=10))
    assert (cause.source, cause.amount) == ("y = exp(x)", "about 20% more work")


def test_work_added_after_the_part_that_lines_cover_blames_none_of_them():
    assert causes(work(line("layer(x)"), calls=10), work(line("layer(x)"), calls=12)) == ()


def test_a_count_from_before_lines_were_stored_names_none():
    assert causes(Work(operations=1, bytes=5, repeatable=True), work(line("a"))) == ()


def test_only_functions_that_explain_the_slowdown_are_named():
    before = [FunctionTime("a.py", 1, "steady", 0.010), FunctionTime("a.py", 9, "moved", 0.004)]
    after = [
        FunctionTime("a.py", 3, "steady", 0.0101),
        FunctionTime("b.py", 1, "moved", 0.004),
        FunctionTime("a.py", 20, "table", 0.005),
    ]
    (cause,) = line_text.python_causes(before, after, 0.005)
    assert (cause.function, cause.amount) == ("table", "up to 5.00 ms more Python")
