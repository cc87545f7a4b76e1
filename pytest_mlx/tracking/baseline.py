"""Which stored results a benchmark is judged against."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pytest_mlx.tracking.records import Anchor, Result, Run

RECENT_RUNS = 10
ANCHOR_RUNS = 5
_MAX_RUNS_WITHOUT_ANCHOR = 50


class Accepted(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reason(self) -> str: ...


@dataclass(frozen=True)
class Past:
    result: Result
    run: Run

    @property
    def mlx_version(self) -> str | None:
        return self.run.versions.get("MLX")


@dataclass(frozen=True)
class Baseline:
    good: tuple[Past, ...] = ()  # the oldest first
    anchor: Anchor | None = None
    inconclusive_streak: int = 0
    acceptances: tuple[str, ...] = ()
    accepted_reason: str | None = None  # set while an acceptance is what leaves `good` empty


def is_good(result: Result) -> bool:
    return (
        result.outcome == "passed"
        and result.verdict not in ("slower", "inconclusive")
        and result.memory_verdict != "larger"
    )


def find_baseline(newest_first: Iterable[Past], acceptances: Sequence[Accepted] = ()) -> Baseline:
    """Results from before an acceptance do not count: that is how each machine honours it once."""
    honoured = {one.name for one in acceptances}
    good: list[Past] = []
    anchor, reason, streak, streak_ended = None, None, 0, False
    for past in newest_first:
        result = past.result
        if not honoured.issubset(result.acceptances):
            reasons = [one.reason for one in acceptances if one.name not in result.acceptances]
            reason = None if good else "; ".join(reasons)
            break
        streak_ended = streak_ended or result.verdict != "inconclusive"
        streak += not streak_ended
        if is_good(result):
            honoured.update(result.acceptances)  # deleting an acceptance's file does not undo it
            anchor = anchor or result.anchor
            good.append(past)
        if len(good) >= (RECENT_RUNS if anchor else _MAX_RUNS_WITHOUT_ANCHOR):
            break
    good.reverse()
    if anchor is None and len(good) >= ANCHOR_RUNS:
        anchor = summarise(good[:ANCHOR_RUNS])
    return Baseline(tuple(good[-RECENT_RUNS:]), anchor, streak, tuple(sorted(honoured)), reason)


def summarise(runs: Sequence[Past]) -> Anchor:
    version = runs[-1].mlx_version
    seconds = math.exp(centre([math.log(one.result.seconds) for one in runs]))
    # The controls are MLX code too, so a ratio to them holds only within one version.
    alike = [one.result for one in runs if one.mlx_version == version]
    controls = {
        name: seconds / math.exp(centre([math.log(one.seconds / one.control_seconds[name]) for one in alike]))
        for name in alike[-1].control_seconds
        if all(name in one.control_seconds for one in alike)
    }
    peaks = [one.result.peak_memory_bytes for one in runs if one.result.peak_memory_bytes is not None]
    return Anchor(
        seconds, controls, statistics.median_high(peaks) if peaks else None, runs[-1].run.commit, version
    )


def centre(values: Sequence[float]) -> float:
    """The Hodges-Lehmann estimate: nearly as steady as a mean, and a stray run cannot carry it off."""
    return statistics.median((a + b) / 2 for index, a in enumerate(values) for b in values[index:])
