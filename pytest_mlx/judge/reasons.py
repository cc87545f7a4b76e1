"""The one list of reasons for which a benchmark fails. The gate, the reports and the commands all ask it."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Result

UNRESOLVED_RUNS_THAT_FAIL = 3


class Reason(enum.Enum):
    SLOWER = enum.auto()
    STAYED_INCONCLUSIVE = enum.auto()
    INCONCLUSIVE = enum.auto()
    MORE_WORK = enum.auto()
    MORE_MEMORY = enum.auto()
    WORK_NOT_COMPARED = enum.auto()
    NEW = enum.auto()
    OVER_MAX_MEMORY = enum.auto()
    UNDER_MIN_EFFICIENCY = enum.auto()
    LEAK = enum.auto()
    IMPOSSIBLE_RATE = enum.auto()
    UNDER_FLOOR = enum.auto()


TIME_REASONS = frozenset({Reason.SLOWER, Reason.STAYED_INCONCLUSIVE, Reason.INCONCLUSIVE})


class Gates(NamedTuple):
    """What a run knows beyond the result: the user's limits, the machine, and the benchmark's past."""

    fail_on: Collection[str] = ()
    restarted: bool = False  # an acceptance, or a new way to measure or count, is why there is no baseline
    bare_metal: bool = False
    unresolved_runs: int = 0  # inconclusive and over the tolerance, in a row, this one included
    max_memory: int | None = None
    min_efficiency: float | None = None
    peak_gbs: float | None = None  # the device's published peak
    lowest_peak_gbs: float | None = None  # the same, of the slowest chip that this one may be
    floor: float | None = None  # the least share of that for a built-in bandwidth kernel


def reasons_to_fail(result: Result, gates: Gates) -> list[Reason]:
    timed, change = result.seconds is not None, result.change
    inconclusive = result.verdict == "inconclusive"
    # Bare metal has no neighbours that could explain several slow runs in a row.
    stuck = inconclusive and gates.bare_metal and gates.unresolved_runs >= UNRESOLVED_RUNS_THAT_FAIL
    slowdown_ruled_out = change is not None and change.high <= change.tolerance
    work_not_compared = not timed and result.memory_verdict is not None and result.work_verdict is None
    new = (result.verdict if timed else result.work_verdict) == "new"
    max_memory, min_efficiency = gates.max_memory, gates.min_efficiency if timed else None
    kernel_gbs = (result.bandwidth_gbs or 0) if result.kind == "bandwidth" else None
    holds = {
        Reason.SLOWER: result.verdict == "slower",
        Reason.STAYED_INCONCLUSIVE: stuck,
        Reason.INCONCLUSIVE: inconclusive and not stuck and "inconclusive" in gates.fail_on,
        Reason.MORE_WORK: result.work_verdict == "more" and not slowdown_ruled_out,
        Reason.MORE_MEMORY: result.memory_verdict == "larger",
        Reason.WORK_NOT_COMPARED: work_not_compared
        and "inconclusive" in gates.fail_on
        and not gates.restarted,
        Reason.NEW: new and "new" in gates.fail_on and not gates.restarted,
        Reason.OVER_MAX_MEMORY: max_memory is not None and (result.peak_memory_bytes or 0) > max_memory,
        Reason.UNDER_MIN_EFFICIENCY: min_efficiency is not None
        and ((share := efficiency(result, gates)) is None or share < min_efficiency),
        Reason.LEAK: max_memory is not None and bool(result.leak_bytes_per_call),
        Reason.IMPOSSIBLE_RATE: kernel_gbs is not None
        and gates.peak_gbs is not None
        and kernel_gbs > IMPOSSIBLE_SHARE * gates.peak_gbs,
        Reason.UNDER_FLOOR: kernel_gbs is not None
        and kernel_gbs < (gates.floor or 0) * (gates.lowest_peak_gbs or 0),
    }
    return [reason for reason in Reason if holds[reason]]


def regressions(result: Result) -> list[Reason]:
    """Return the reasons that hold whatever the flags and limits: slower, more work and more memory."""
    return reasons_to_fail(result, Gates())


def failed_on_time(result: Result) -> bool:
    """Return whether its time failed a stored result. The run's flags are not stored, but a failure is."""
    gates = Gates(fail_on=["inconclusive"] if result.failure else [])
    return not TIME_REASONS.isdisjoint(reasons_to_fail(result, gates))


def share_of_peak(result: Result, gates: Gates) -> float | None:
    """Return None if no peak is known, or the work is not bound by memory."""
    if gates.lowest_peak_gbs and result.bandwidth_gbs and result.bound != "compute":
        return result.bandwidth_gbs / gates.lowest_peak_gbs
    return None


def efficiency(result: Result, gates: Gates) -> float | None:
    """Return what min_efficiency is held against: the share of the peak, or else of the measured ceiling."""
    return share_of_peak(result, gates) or result.ceiling_efficiency
