"""A benchmark's rates, and which of a device's limits bounds it."""

from dataclasses import dataclass
from typing import NamedTuple


class DispatchCost(NamedTuple):
    call_seconds: float  # of a call with one tiny operation
    operation_seconds: float  # of each further one

    def of_call(self, operations: int, waits: int = 0) -> float:
        return (waits + 1) * self.call_seconds + self.operation_seconds * max(0, operations - 1)


@dataclass(frozen=True)
class Rates:
    """These are fields of Result."""

    bandwidth_gbs: float | None
    gflops: float | None
    tokens_per_second: float | None
    peak_bandwidth_gbs: float | None
    efficiency: float | None


@dataclass(frozen=True)
class Roofline:
    """These are fields of Result."""

    ceiling_bandwidth_gbs: float | None = None
    ceiling_gflops: float | None = None
    ceiling_efficiency: float | None = None
    bound: str | None = None


def find_rates(
    seconds: float, size: int | None, flops: int | None, tokens: int | None, peak_gbs: float | None
) -> Rates:
    bandwidth = size / seconds / 1e9 if size else None
    return Rates(
        bandwidth_gbs=bandwidth,
        gflops=flops / seconds / 1e9 if flops else None,
        tokens_per_second=tokens / seconds if tokens else None,
        peak_bandwidth_gbs=peak_gbs if bandwidth else None,
        efficiency=bandwidth / peak_gbs if peak_gbs and bandwidth else None,
    )


def find_roofline(
    seconds: float,
    rates: Rates,
    operations: int,
    ceiling_gbs: float | None,
    ceiling_gflops: float | None,
    dispatch: DispatchCost,
) -> Roofline:
    """The bound is whichever limit alone would take the largest share of the time."""
    shares = {}
    if rates.bandwidth_gbs and ceiling_gbs:
        shares["memory"] = rates.bandwidth_gbs / ceiling_gbs
    if rates.gflops and ceiling_gflops:
        shares["compute"] = rates.gflops / ceiling_gflops
    largest = max(shares.values(), default=None)

    share = min(1.0, dispatch.of_call(operations) / seconds)
    # With nothing declared to set against it, dispatch has to explain half of the time.
    if share > (0.5 if largest is None else max(largest, 0.1)):
        shares["dispatch"] = share
    return Roofline(ceiling_gbs, ceiling_gflops, largest, max(shares, key=shares.__getitem__, default=None))
