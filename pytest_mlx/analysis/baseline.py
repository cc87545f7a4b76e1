"""Which stored results a benchmark is judged against."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_mlx.results.acceptance import Acceptance
from pytest_mlx.results.records import Anchor, Result, Run
from pytest_mlx.results.result_file import parse_time

RECENT_RUNS = 10
ANCHOR_RUNS = 5
_MAX_RUNS_WITHOUT_ANCHOR = 50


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


def find_baseline(newest_first: Iterable[Past], acceptances: Sequence[Acceptance] = ()) -> Baseline:
    """Results from before an acceptance do not count: that is how each machine honours it once."""
    honoured = {one.name for one in acceptances}
    good: list[Past] = []
    anchor, reason, streak, streak_ended = None, None, 0, False
    failed_as_new = 0  # each of these has already searched the runs before it
    for past in newest_first:
        result = past.result
        if not honoured.issubset(result.acceptances):
            missed = [one for one in acceptances if one.name not in result.acceptances]
            reason = "; ".join(one.reason for one in missed)
            started_anew = good and good[-1].result.verdict == "new"
            if started_anew or any(parse_time(past.run.time) < parse_time(one.time) for one in missed):
                break
            continue  # a late run of a commit from before the acceptance
        failed_as_new += result.verdict == "new" and not is_good(result)
        streak_ended = streak_ended or result.verdict != "inconclusive"
        streak += not streak_ended
        if is_good(result):
            honoured.update(result.acceptances)  # deleting an acceptance's file does not undo it
            anchor = anchor or result.anchor
            good.append(past)
        if (anchor and len(good) >= RECENT_RUNS) or max(len(good), failed_as_new) >= _MAX_RUNS_WITHOUT_ANCHOR:
            break
    good.reverse()
    if anchor is None and len(good) >= ANCHOR_RUNS:
        anchor = summarise(good[:ANCHOR_RUNS])
    return Baseline(
        tuple(good[-RECENT_RUNS:]), anchor, streak, tuple(sorted(honoured)), None if good else reason
    )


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
