import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx.hardware.chips import builtin_chips, parse_chip
from pytest_mlx.selection.specs import parse_specs

FLEET = ["M1", "M1 Max", "M2 Pro", "M2 Ultra", "M3", "M3 Max", "M4 Pro", "M10", "A18 Pro"]


def matching(*specs):
    wanted = parse_specs(specs, builtin_chips())
    return [name for name in FLEET if wanted.matches(parse_chip(name))]


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        ((), FLEET),
        (("M3 Max",), ["M3 Max"]),
        ((" apple  m3MAX\t",), ["M3 Max"]),
        (("M1",), ["M1"]),
        (("M1*",), ["M1", "M1 Max"]),
        (("* Max",), ["M1 Max", "M3 Max"]),
        (("* Pro",), ["M2 Pro", "M4 Pro", "A18 Pro"]),
        ((">=M3",), ["M3", "M3 Max", "M4 Pro", "M10"]),
        (("> M3",), ["M4 Pro", "M10"]),
        (("<M2",), ["M1", "M1 Max"]),
        (("<=M2",), ["M1", "M1 Max", "M2 Pro", "M2 Ultra"]),
        ((">=M2 Max",), ["M2 Ultra", "M3 Max"]),
        (("<=M3 Pro",), ["M1", "M2 Pro", "M3"]),
        ((">=M2, <M4",), ["M2 Pro", "M2 Ultra", "M3", "M3 Max"]),
        ((">=M3,!=M3 Max",), ["M3", "M4 Pro", "M10"]),
        (("!=M1*",), FLEET[2:]),
        (("!=M1*", "!=* Pro"), ["M2 Ultra", "M3", "M3 Max", "M10"]),
        (("* Max", "M2*", "!=M1*"), ["M2 Pro", "M2 Ultra", "M3 Max"]),
        (("<M2", ">=M4"), ["M1", "M1 Max", "M4 Pro", "M10"]),
        (("A18 Pro",), ["A18 Pro"]),
        (("M9 Max",), []),
    ],
)
def test_grammar(specs, names):
    assert matching(*specs) == names


@pytest.mark.parametrize("specs", [(), ("!=M1",), ("<M4",)])
def test_nothing_matches_off_apple_silicon(specs):
    assert not parse_specs(specs, builtin_chips()).matches(None)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (("M3 Maxx",), 'did you mean "M3 Max"'),
        (("M9 Ulta",), 'did you mean "M9 Ultra"'),
        ((">=M3-Pro",), 'did you mean ">=M3 Pro"'),
        (("=>M3",), 'such as .*">=M3"'),
        (("M3+",), 'such as .*">=M3"'),
        (("Max",), 'did you mean "\\* Max"'),
        (("* Mx",), 'did you mean "\\* Max"'),
        (("",), "is not a chip spec such as"),
        (("H100",), "is not a chip spec such as"),
        (("M1 0",), "not a chip spec"),
        ((">=M2,",), "not a chip spec"),
        ((">M2 Max",), "ambiguous"),
        ((">=A18",), "M-series"),
        ((">=* Max",), "M-series"),
        (("M1,M2",), "a comma means both"),
        ((">=M4,<M2",), "no chip can be"),
        (("M1", "!=M1*"), "no chip can be M1 except M1\\*"),
        ((">=M2", "<M4"), 'use a comma: ">=M2,<M4"'),
        (("<=M2", ">=M3"), "use a comma"),
    ],
)
def test_a_malformed_spec_is_explained(specs, message):
    with pytest.raises(ValueError, match=message):
        matching(*specs)


WORDS = st.sampled_from(
    [">=", "<=", "<", ">", "!=", ",", "*", " ", "M1", "m3", "A18", "Max", "pro", "Apple", "0"]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(WORDS | st.text(max_size=1), max_size=5).map("".join))
def test_text_is_refused_or_means_what_a_skip_prints(text):
    try:
        parsed = parse_specs([text], builtin_chips())
    except ValueError:
        return
    wanted, _, excluded = str(parsed).partition(" except ")
    exclusions = [f"!={name}" for name in excluded.split(" and ") if name]
    assert matching(wanted, *exclusions) == matching(text)
