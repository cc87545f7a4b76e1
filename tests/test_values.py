import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlx import values


@pytest.mark.parametrize(
    ("given_value", "fraction"),
    [
        (5, 0.05),
        ("2.5", 0.025),
        ("5%", 0.05),
        (" 5 % ", 0.05),
        ("0.5%", 0.005),
        (1, 0.01),
        (0, 0),
        ("200", 2),
    ],
)
def test_percentages(given_value, fraction):
    assert values.parse_percent(given_value) == pytest.approx(fraction)


@pytest.mark.parametrize("bad", ["", "five", "-5", "nan", "inf%", "5%%", True, None])
def test_bad_percentages(bad):
    with pytest.raises(ValueError, match="is not a percentage"):
        values.parse_percent(bad)


def test_a_bare_fraction_is_ambiguous():
    with pytest.raises(ValueError, match=r'write "5%" or "0\.05%"'):
        values.parse_percent(0.05)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (1024, 1024),
        ("512MB", 512e6),
        (" 512 mb ", 512e6),
        ("2GiB", 2**31),
        ("1.5k", 1500),
        ("7 bytes", 7),
        (1e9, 1e9),
    ],
)
def test_sizes(text, size):
    assert values.parse_size(text) == size


@pytest.mark.parametrize("text", ["400", " 400 GB/s", "400gbs", "4e2"])
def test_bandwidths(text):
    assert values.parse_bandwidth(text) == 400


@settings(derandomize=True, max_examples=300)
@given(st.text(alphabet="0123456789.eE+-% kKMGTibB_nanf", max_size=12))
@pytest.mark.parametrize("parse", [values.parse_percent, values.parse_size, values.parse_bandwidth])
def test_any_text_is_refused_or_gives_a_usable_number(parse, text):
    try:
        number = parse(text)
    except ValueError:
        return
    assert 0 <= number < float("inf")
