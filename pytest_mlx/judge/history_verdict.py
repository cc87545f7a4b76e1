"""A benchmark's verdicts against its saved runs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from pytest_mlx.judge.baseline import Baseline
from pytest_mlx.judge.differences import condition_differences, version_differences
from pytest_mlx.judge.memory import MemoryChange, MemoryFigures
from pytest_mlx.judge.prediction import assumed_noise, margin
from pytest_mlx.judge.verdicts import Interval, TimeChange, Verdict, classify
from pytest_mlx.judge.work import against_history
from pytest_mlx.results.records import Anchor, Past, Result, Run

RECENT_RUNS = 20
ANCHOR_RUNS = 10
_RUNS_OF_AN_IMPROVEMENT = 5
# Methods differ in how they warm up and where arrays lie, which alone changes a time by up to 15%.
_OTHER_METHOD_MARGIN = math.log1p(0.15)


def judge(
    now: Result, run: Run, baseline: Baseline, tolerance: float, work_tolerance: float | None = None
) -> Verdict:
    """Judge whichever of time, memory and work `now` has, and give the anchor that it hands on."""
    verdict = _judge_time(now, run, baseline, tolerance) if now.seconds is not None else Verdict(timed=False)
    # Another method's peak says nothing of this one's: it can be a quarter of it, or four times it.
    alike = [past.result for past in baseline.counted if past.run.method == run.method]
    memory, held = _judge_memory(MemoryFigures.stored_in(now), alike, tolerance)
    anchor = replace(
        verdict.anchor or Anchor(None),
        peak_memory_bytes=held.peak,
        input_memory_bytes=held.input,
        retained_memory_bytes=held.retained,
    )
    work = None
    if now.work and not now.rate_of:
        work_tolerance = tolerance if work_tolerance is None else work_tolerance
        work = against_history(now.work, now.device, run, baseline.counted, work_tolerance)
        if work.verdict == "same" and (work.estimate or 0) > 0:  # or else this count is itself the cheapest
            anchor = replace(anchor, work=work.baseline, work_commit=work.baseline_commit)
    is_new = not (baseline.timed if verdict.timed else baseline.counted)
    return replace(
        verdict,
        memory=memory,
        work=work,
        other_method=verdict.other_method if verdict.timed else bool(work and not work.counted_alike),
        anchor=None if anchor == Anchor(None) else anchor,
        acceptances=baseline.acceptances,
        accepted_reason=baseline.accepted_reason if is_new else None,
    )


def _judge_time(now: Result, run: Run, baseline: Baseline, tolerance: float) -> Verdict:
    """Compare the fastest round with those of the baseline's runs."""
    timed = [past for past in baseline.timed if past.run.method == run.method or _saw_same_work(past, now)]
    if not timed:
        return Verdict(other_method=bool(baseline.timed))

    alike = [past for past in timed if past.run.method == run.method]
    usable = alike if len(alike) >= ANCHOR_RUNS else timed
    mixed = len(alike) < len(usable)
    by_fastest = bool(now.samples) and all(past.result.samples for past in usable)
    time_of = fastest_seconds if by_fastest else _median_seconds

    start = _last_improvement([time_of(past.result) for past in usable], tolerance)
    runs, recent = usable[start:], usable[start:][-RECENT_RUNS:]
    first = runs[:ANCHOR_RUNS]
    # Method 1 stored anchors of medians.
    stored = runs[-1].result.anchor if run.method > 1 and by_fastest and not (start or mixed) else None
    if stored and stored.seconds:
        anchor_seconds, anchor_commit, settled = stored.seconds, stored.commit, True
    else:
        anchor_seconds = statistics.median_high(time_of(past.result) for past in first)
        anchor_commit, settled = first[-1].run.commit, len(runs) >= ANCHOR_RUNS
    times = [time_of(past.result) for past in recent]
    level = min(anchor_seconds, statistics.median_high(times))

    noise = assumed_noise(run.hardware.virtual, [_scatter(past.result) for past in recent])
    half_width = margin([math.log(time) for time in times], noise) + (_OTHER_METHOD_MARGIN if mixed else 0)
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
        baseline_commit=latest.commit if level == statistics.median_high(times) else anchor_commit,
        versions=version_differences(latest.versions, run.versions),
        conditions=condition_differences(latest, run),
    )
    unresolved = interval.estimate > tolerance and classify(interval, tolerance) == "inconclusive"
    return Verdict(
        change,
        baseline_functions=next(
            (past.result.functions for past in reversed(recent) if past.result.functions is not None), None
        ),
        unresolved_runs=baseline.unresolved_runs + 1 if unresolved and not mixed else 0,
        anchor=Anchor(anchor_seconds, commit=anchor_commit) if settled and by_fastest and not mixed else None,
    )


def _saw_same_work(past: Past, now: Result) -> bool:
    """Another method may have missed part of a call's state, and then timed less than this one does."""
    before, after = past.result.work, now.work
    return before is None or after is None or before.operations == after.operations


def _judge_memory(
    now: MemoryFigures, oldest_first: Sequence[Result], tolerance: float
) -> tuple[MemoryChange, MemoryFigures]:
    """Compare with the recent runs or the anchor, whichever is smaller. Also return the anchor to hand on."""
    recent = _usual_memory(oldest_first[-ANCHOR_RUNS:])
    stored = oldest_first[-1].anchor if oldest_first else None
    anchor = MemoryFigures.stored_in(stored) if stored else MemoryFigures()
    settled = anchor != MemoryFigures()
    if not settled:
        anchor, settled = _usual_memory(oldest_first[:ANCHOR_RUNS]), len(oldest_first) >= ANCHOR_RUNS
    # Losing a lasting improvement is a regression, so the anchor follows it down.
    figures = MemoryChange(recent, anchor, tolerance).compared()
    improved = {figure.name: figure.now_bytes for figure in figures if figure.verdict == "smaller"}
    held = anchor._replace(**improved) if settled else MemoryFigures()
    return MemoryChange(now, recent.least(anchor), tolerance), held


def _usual_memory(results: Sequence[Result]) -> MemoryFigures:
    columns = zip(*map(MemoryFigures.stored_in, results), strict=True)
    measured = ([size for size in column if size is not None] for column in columns)
    return MemoryFigures(*(statistics.median_high(sizes) if sizes else None for sizes in measured))


def fastest_seconds(result: Result) -> float:
    """Noise only ever adds time, so the fastest round varies least between runs."""
    return _median_seconds(result) * (min(result.samples) / statistics.median(result.samples))


def _median_seconds(result: Result) -> float:
    assert result.seconds is not None
    return result.seconds


def _scatter(result: Result) -> float:
    """Return how far nine in ten rounds were from the fastest, as a logarithm."""
    ordered = sorted(result.samples or [_median_seconds(result)])
    return math.log(ordered[int(0.9 * (len(ordered) - 1))] / ordered[0])


def _last_improvement(times: Sequence[float], tolerance: float) -> int:
    """Return where a faster level began, or 0. Taken for noise, the step would hide a return to the old."""
    span = _RUNS_OF_AN_IMPROVEMENT
    for start in range(len(times) - span, span - 1, -1):
        if max(times[start:]) * (1 + tolerance) < min(times[start - span : start]):
            return start
    return 0
