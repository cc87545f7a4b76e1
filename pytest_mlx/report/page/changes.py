"""The plot of a paired run: each benchmark's change, its interval and its tolerance, on one axis."""

import math
from typing import NamedTuple

from pytest_mlx.report import wording
from pytest_mlx.report.formatting import signed_percent
from pytest_mlx.results.records import Run

_MARGIN = 1.15
_TOLERANCES = 3  # the least that the axis spans either way, so that noise does not fill it
_LEAST_REACH = 0.01
_LEAST_RATIO = 1e-9


class Row(NamedTuple):
    """Places are percentages of the axis."""

    id: str
    verdict: str
    text: str
    estimate: float
    interval: tuple[float, float]
    tolerance: tuple[float, float]
    runs_off: tuple[bool, bool]  # whether the interval leaves the axis at either end


class Plot(NamedTuple):
    rows: list[Row]  # the largest slowdown first
    ticks: list[str]  # evenly spaced, from end to end


def changes_plot(run: Run) -> Plot | None:
    changes = [(one, one.change) for one in run.results if one.against and one.change]
    if not changes:
        return None
    # The axis is logarithmic. It fits the estimates; an interval may run off its end.
    least = _TOLERANCES * _log(min(change.tolerance for _, change in changes))
    reach = max(least, _LEAST_REACH, *(_MARGIN * abs(_log(change.estimate)) for _, change in changes))

    def place(fraction: float) -> float:
        return round(50 + 50 * max(-1, min(1, _log(fraction) / reach)), 2)

    rows = [
        Row(
            result.id,
            result.verdict or "",
            wording.describe_interval(change),
            place(change.estimate),
            (place(change.low), place(change.high)),
            (place(-change.tolerance), place(change.tolerance)),
            (_log(change.low) < -reach, _log(change.high) > reach),
        )
        for result, change in sorted(changes, key=lambda pair: -pair[1].estimate)
    ]
    return Plot(rows, [signed_percent(math.expm1(-reach)), "no change", signed_percent(math.expm1(reach))])


def _log(fraction: float) -> float:
    return math.log(max(1 + fraction, _LEAST_RATIO))
