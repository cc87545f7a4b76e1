import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import stdtrit

from pytest_mlx.student_t import t_quantile


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(1e-6, 1 - 1e-6), st.integers(1, 30) | st.integers(1, 2000))
def test_it_agrees_with_scipy(probability, degrees):
    assert t_quantile(probability, degrees) == pytest.approx(
        stdtrit(degrees, probability), rel=1e-6, abs=1e-7
    )


@pytest.mark.parametrize(("probability", "degrees"), [(0, 5), (1, 5), (0.9, 0)])
def test_what_has_no_quantile_is_refused(probability, degrees):
    with pytest.raises(ValueError, match="no t quantile"):
        t_quantile(probability, degrees)
