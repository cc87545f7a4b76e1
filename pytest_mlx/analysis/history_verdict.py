"""A benchmark's verdict against its saved runs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from pytest_mlx.analysis.baseline import Baseline
from pytest_mlx.analysis.differences import condition_differences, version_differences
from pytest_mlx.analysis.prediction import assumed_noise, margin
from pytest_mlx.analysis.verdicts import Interval, TimeChange, Verdict, classify, classify_memory
from pytest_mlx.results.records import Anchor, Past, Run

RECENT_RUNS = 20
ANCHOR_RUNS = 10
_RUNS_OF_AN_IMPROVEMENT = 5
# The first measuring method moved arrays between rounds, which alone changes a time by up to 15%.
_OTHER_METHOD_MARGIN = math.log1p(0.15)


class Measured(Protocol):
    """A new timing, or a stored result."""

    @property
    def seconds(self) -> float | None: ...
    @property
    def samples(self) -> Sequence[float]: ...
    @property
    def peak_memory_bytes(self) -> int | None: ...


def judge(now: Measured, run: Run, baseline: Baseline, tolerance: float) -> Verdict:
    """Compare the fastest round with those of the baseline's runs."""
    baseline = replace(baseline, runs=tuple(past for past in baseline.runs if past.result.seconds))
    if not baseline.runs or now.seconds is None:
        memory = classify_memory(now.peak_memory_bytes, None, tolerance)
        return Verdict(
            None, memory, acceptances=baseline.acceptances, accepted_reason=baseline.accepted_reason
        )

    alike = [past for past in baseline.runs if past.run.method == run.method]
    usable = alike if len(alike) >= ANCHOR_RUNS else baseline.runs
    mixed = len(alike) < len(usable)
    by_fastest = bool(now.samples) and all(past.result.samples for past in usable)
    time_of = fastest_seconds if by_fastest else _median_seconds

    start = _last_improvement([time_of(past.result) for past in usable], tolerance)
    runs, recent = usable[start:], usable[start:][-RECENT_RUNS:]
    first = runs[:ANCHOR_RUNS]
    # Only the present method stores anchors of fastest rounds.
    handed_on = runs[-1].result.anchor if run.method > 1 and by_fastest and not (start or mixed) else None
    anchor = handed_on or Anchor(
        statistics.median_high(time_of(past.result) for past in first),
        peak_memory_bytes=_usual_peak(first),
        commit=first[-1].run.commit,
    )
    times = [time_of(past.result) for past in recent]
    level = min(anchor.seconds, statistics.median_high(times))

    noise = assumed_noise(run.hardware.virtual, [_scatter(past.result) for past in recent])
    half_width = margin([math.log(one) for one in times], noise) + mixed * _OTHER_METHOD_MARGIN
    estimate = math.log(time_of(now) / level)
    interval = Interval.from_logs(estimate, estimate - half_width, estimate + half_width)
    latest = runs[-1].run
    change = TimeChange(
        seconds=time_of(now),
        baseline_seconds=level,
        statistic="fastest" if by_fastest else "median",
        interval=interval,
        tolerance=tolerance,
        baseline_runs=len(recent),
        baseline_commit=latest.commit if level == statistics.median_high(times) else anchor.commit,
        versions=version_differences(latest.versions, run.versions),
        conditions=condition_differences(latest, run),
    )
    unresolved = interval.estimate > tolerance and classify(interval, tolerance) == "inconclusive"
    # Another method's peak says nothing of this one's: it can be a quarter of it, or four times it.
    peaks = (_usual_peak(alike[-ANCHOR_RUNS:]), None if mixed else anchor.peak_memory_bytes)
    usual_peak = min((one for one in peaks if one is not None), default=None)
    return Verdict(
        change,
        classify_memory(now.peak_memory_bytes, usual_peak, tolerance),
        usual_peak,
        unresolved_runs=baseline.unresolved_runs + 1 if unresolved and not mixed else 0,
        anchor=anchor if by_fastest and not mixed and (handed_on or len(runs) >= ANCHOR_RUNS) else None,
        acceptances=baseline.acceptances,
    )


def fastest_seconds(measured: Measured) -> float:
    """Noise only ever adds time, so the fastest round varies least between runs."""
    return _median_seconds(measured) * (min(measured.samples) / statistics.median(measured.samples))


def _median_seconds(measured: Measured) -> float:
    assert measured.seconds is not None
    return measured.seconds


def _scatter(measured: Measured) -> float:
    """Return how far nine in ten rounds were from the fastest, as a logarithm."""
    ordered = sorted(measured.samples or [_median_seconds(measured)])
    return math.log(ordered[int(0.9 * (len(ordered) - 1))] / ordered[0])


def _last_improvement(times: Sequence[float], tolerance: float) -> int:
    """Return where a faster level began, or 0. Taken for noise, the step would hide a return to the old."""
    span = _RUNS_OF_AN_IMPROVEMENT
    for start in range(len(times) - span, span - 1, -1):
        if max(times[start:]) * (1 + tolerance) < min(times[start - span : start]):
            return start
    return 0


def _usual_peak(runs: Sequence[Past]) -> int | None:
    peaks = [past.result.peak_memory_bytes for past in runs if past.result.peak_memory_bytes is not None]
    return statistics.median_high(peaks) if peaks else None
