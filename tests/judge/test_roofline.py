import pytest

from pytest_mlx.judge.roofline import DispatchCost, with_roofline
from pytest_mlx.report.formatting import binding_limit
from pytest_mlx.results.records import Result


@pytest.mark.parametrize(
    ("seconds", "declared", "operations", "bound", "share"),
    [
        (0.02, {"bytes": 10**9, "flops": 10**9}, 1, "memory", 0.5),
        (0.04, {"bytes": 10**8, "flops": 10**10}, 1, "compute", 0.25),
        (0.0001, {"bytes": 1000}, 1, "dispatch", 0.0001),
        (0.002, {"bytes": 10**6}, 600, "dispatch", 0.005),
        (0.5, {"bytes": 10**6}, 1, "memory", 0.00002),
        (0.0001, {}, 1, "dispatch", None),
        (0.5, {"tokens": 1}, 1, None, None),
    ],
)
def test_the_bound_is_the_limit_that_takes_longest(seconds, declared, operations, bound, share):
    gbs, gflops = (declared.get(name, 0) / seconds / 1e9 for name in ("bytes", "flops"))
    result = Result("id", seconds, bandwidth_gbs=gbs, gflops=gflops)
    found = with_roofline(result, 100, 1000, DispatchCost(8e-5, 3e-6).of_call(operations))
    assert (found.bound, found.ceiling_efficiency) == (bound, pytest.approx(share))


@pytest.mark.parametrize(
    ("bound", "share", "named"),
    [
        ("memory", 0.5, "memory"),
        ("memory", 0.02, None),
        ("compute", 0.02, None),
        ("dispatch", 0.02, "dispatch"),
    ],
)
def test_a_limit_that_explains_little_is_not_named(bound, share, named):
    assert binding_limit(Result("id", 1.0, bound=bound, ceiling_efficiency=share)) == named
