"""Which of a device's limits bounds a benchmark."""

from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.results.records import Result


class DispatchCost(NamedTuple):
    call_seconds: float  # of a call with one tiny operation
    operation_seconds: float  # of each further one

    def of_call(self, operations: int, waits: int = 0) -> float:
        return (waits + 1) * self.call_seconds + self.operation_seconds * max(0, operations - 1)


def with_roofline(
    result: Result, ceiling_gbs: float | None, ceiling_gflops: float | None, dispatch_seconds: float
) -> Result:
    """The bound is whichever limit alone would take the largest share of the time."""
    assert result.seconds is not None
    shares = {}
    if result.bandwidth_gbs and ceiling_gbs:
        shares["memory"] = result.bandwidth_gbs / ceiling_gbs
    if result.gflops and ceiling_gflops:
        shares["compute"] = result.gflops / ceiling_gflops
    largest = max(shares.values(), default=None)

    share = min(1.0, dispatch_seconds / result.seconds)
    # With nothing declared to set against it, dispatch has to explain half of the time.
    if share > (0.5 if largest is None else max(largest, 0.1)):
        shares["dispatch"] = share
    return replace(
        result,
        ceiling_bandwidth_gbs=ceiling_gbs,
        ceiling_gflops=ceiling_gflops,
        ceiling_efficiency=largest,
        bound=max(shares, key=shares.__getitem__, default=None),
    )
