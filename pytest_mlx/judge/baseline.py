"""The history as a base: which saved runs a benchmark is judged against, and what it hands on to the next."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.judge.prediction import ANCHOR_RUNS, compare_saved, time_anchor
from pytest_mlx.judge.verdicts import Policy, classify_memory, judge
from pytest_mlx.judge.work import counted_alike, weights_for
from pytest_mlx.measure.memory_use import MemoryUse
from pytest_mlx.results.measurement import (
    Measurement,
    rate_name,
    same_benchmark,
    to_results,
    workload_differences,
)
from pytest_mlx.results.records import TIMES, Acceptance, Anchor, Finding, Past, Result, Run, parse_time

BASELINE_RUNS = 30
# Bare metal has no neighbours that could explain so many inconclusive runs in a row, all over the tolerance.
UNRESOLVED_RUNS_THAT_FAIL = 3
_MAX_RUNS_READ = 200  # of a benchmark that keeps failing, or is seldom timed
_ANCHORED = ("peak_memory_bytes", "total_memory_bytes", "retained_memory_bytes")


class Baseline(NamedTuple):
    """The saved runs of a benchmark, or of one of its rates."""

    timed: tuple[Past, ...]  # those that its time is compared with, the oldest first
    counted: tuple[Past, ...]  # likewise for work and memory, which untimed runs have too
    latest: Past | None  # whether it serves or not; None after an acceptance
    unresolved_runs: int  # the latest ones that were inconclusive and over the tolerance
    acceptances: tuple[str, ...]
    accepted_reason: str | None  # set if an acceptance has cut off earlier runs


class Saved:
    """One benchmark's baselines: under "" the call's, and under its name each rate's."""

    def __init__(
        self,
        past: Callable[[str], Iterable[Past]],
        acceptances: Sequence[Acceptance],
        now: Measurement,
        run: Run,
        default_tolerance: float,
    ) -> None:
        """`past` gives the stored results of an id, the newest first."""
        ids = {"": now.id} | {name: f"{now.id}::{name}" for name in now.rates}
        self._baselines = {
            name: find_baseline(past(own), [one for one in acceptances if one.covers(own)], now, run)
            for name, own in ids.items()
        }
        self._run, self._tolerance = run, default_tolerance
        # A run that failed under its baseline's tolerance does not bring in its own.
        passed = [one for one in self._baselines[""].counted if not one.result.is_regression]
        if passed and passed[-1].result.tolerance is not None:
            self._tolerance = passed[-1].result.tolerance
        elif passed and run.tolerance is not None and passed[-1].run.tolerance is not None:
            self._tolerance = passed[-1].run.tolerance

    def results(
        self, now: Measurement, fail_on: Iterable[str] = (), work_tolerance: float | None = None
    ) -> list[Result]:
        """Return the benchmark's rows, with their findings and the anchors that they hand on."""
        hardware, baselines = self._run.hardware, self._baselines
        notes = [note for name in baselines for note in self._why_new(now, name)]
        if any(note.metric == "note" for note in notes):
            fail_on = set(fail_on) - {"new"}
        stuck = [
            name for name in baselines if baselines[name].unresolved_runs + 1 >= UNRESOLVED_RUNS_THAT_FAIL
        ]
        policy = Policy(
            weights_for(now.device, hardware),
            functools.partial(compare_saved, hardware.virtual),
            set(fail_on),
            work_tolerance,
            stuck if hardware.virtual is False else (),
        )
        timed = {name: list(map(self._measurement, baselines[name].timed)) for name in baselines}
        base, anchor = self._counted(now, policy)
        for name, runs in reversed(timed.items()):  # the call's latest comes last
            base += [_only_time(one, name) for one in runs]
        results = []
        for result in to_results(now, [*judge([now], base, policy), *notes]):
            name = rate_name(result)
            own = _with_time(Anchor(None) if name else anchor, timed[name], now.tolerance)
            results.append(
                replace(
                    result,
                    anchor=None if own == Anchor(None) else own,
                    acceptances=baselines[name].acceptances,
                )
            )
        return results

    def _measurement(self, past: Past) -> Measurement:
        return replace(Measurement.stored(past, self._tolerance), tolerance=self._tolerance)

    def _counted(self, now: Measurement, policy: Policy) -> tuple[list[Measurement], Anchor]:
        """Return the work and memory to compare with, as one measurement, and the anchor to hand on."""
        runs = self._baselines[""].counted
        if not runs:
            return [], Anchor(None)
        memory, anchor = _memory_baseline([past.result for past in runs], now.tolerance)
        cheapest = self._cheapest(now, runs, policy)
        if now.work and cheapest.work and counted_alike(now, cheapest):
            cost_of = policy.weights.of_calls
            if cost_of(cheapest.work) < cost_of(now.work):  # or else this count is itself the cheapest
                anchor = replace(anchor, work=cheapest.work, work_commit=cheapest.commit)
        return [replace(cheapest, samples=(), memory=memory, conditions=runs[-1].run.conditions)], anchor

    def _cheapest(self, now: Measurement, runs: Sequence[Past], policy: Policy) -> Measurement:
        """Return the cheapest count of the runs and their anchors, so that small steps cannot add up."""
        counts: list[Measurement] = []
        for past in runs:
            result, one = past.result, self._measurement(past)
            if result.work_verdict == "more":
                counts.clear()  # a baseline has such a run only if its timing showed the work to be harmless
            elif result.anchor and result.anchor.work:
                counts.append(replace(one, work=result.anchor.work, commit=result.anchor.work_commit))
            counts.append(one)
        latest = counts[-1].work
        if not (now.work and latest):
            return counts[-1]
        # Costs can be ranked only over the same figures.
        alike = [
            one
            for one in counts
            if one.work and one.work.unknown == latest.unknown and counted_alike(now, one)
        ]
        cost_of = policy.weights.for_counts(latest).of_calls
        return min(reversed(alike), key=lambda one: cost_of(one.work or latest), default=counts[-1])

    def _why_new(self, now: Measurement, name: str) -> Iterator[Finding]:
        baseline = self._baselines[name]
        if baseline.timed if now.samples else baseline.counted:
            return
        if baseline.accepted_reason:
            yield Finding("note", "accepted", name=name, details=(baseline.accepted_reason,))
        elif baseline.latest and not _same_method(baseline.latest, self._run, now):
            yield Finding("note", "other_method", name=name)
        elif baseline.latest and not name and not same_benchmark(baseline.latest.result, now):
            yield Finding("gate", "workload", details=workload_differences(baseline.latest.result, now))


def find_baseline(
    newest_first: Iterable[Past], acceptances: Sequence[Acceptance], now: Measurement, run: Run
) -> Baseline:
    """Take the runs since the last acceptance, less failed tests and a regression that still stands."""
    honoured = {acceptance.name for acceptance in acceptances}
    missed: list[Acceptance] = []
    seen: list[Past] = []

    def since_acceptance() -> Iterator[Past]:
        started_anew = False
        for past in itertools.islice(newest_first, _MAX_RUNS_READ):
            result = past.result
            if honoured.issubset(result.acceptances):
                seen.append(past)
                if _can_serve(result) and same_benchmark(result, now) and _same_method(past, run, now):
                    honoured.update(result.acceptances)  # deleting the file does not undo it
                    started_anew = (result.verdict or result.memory_verdict) == "new"
                    yield past
                continue
            missed[:] = [one for one in acceptances if one.name not in result.acceptances]
            # Otherwise it is a late run of a commit from before the acceptance.
            if started_anew or any(parse_time(past.run.time) < parse_time(one.time) for one in missed):
                return

    for_counts, for_times = itertools.tee(since_acceptance())
    counted = list(itertools.islice(for_counts, BASELINE_RUNS))
    timed, unresolved = _timed_runs(
        past for past in (for_times if now.samples else ()) if past.result.seconds
    )
    return Baseline(
        timed,
        tuple(reversed(counted)),
        next(iter(seen), None),
        unresolved,
        tuple(sorted(honoured)),
        "; ".join(acceptance.reason for acceptance in missed) or None,
    )


def _same_method(past: Past, run: Run, now: Measurement) -> bool:
    """pytest-benchmark's files have neither device nor method, and are compared only when a user asks."""
    machines = {work.machine for work in (past.result.work, now.work) if work}
    return (past.run.method == run.method and len(machines) < 2) or None in (past.result.device, now.device)


def _timed_runs(newest_first: Iterator[Past]) -> tuple[tuple[Past, ...], int]:
    """Return the runs for a time's baseline, and how many of the latest are unresolved."""
    # Any slow run before these was followed by a usual time, so it counts as noise.
    slow, earlier = list[Past](), list[Past]()
    for past in newest_first:
        if not _was_slow(past.result):
            earlier = [past, *itertools.islice(newest_first, BASELINE_RUNS - 1)]
            break
        slow.append(past)
    runs = [*reversed(earlier), *reversed(slow)]
    if failed := [past for past in slow if past.result.is_regression]:
        good = runs[: runs.index(failed[-1])]
        # One run cannot hold out against two: it may have been lucky.
        if len(good) != 1 or len(slow) == 1:
            runs = good
    unresolved = itertools.takewhile(lambda past: past.result.verdict == "inconclusive", slow)
    return tuple(runs[-BASELINE_RUNS:]), len(list(unresolved))


def _was_slow(result: Result) -> bool:
    over = result.change is not None and result.change.estimate > result.change.tolerance
    return result.verdict == "slower" or (result.verdict == "inconclusive" and over)


def _can_serve(result: Result) -> bool:
    """A test that failed for anything but its time may have done other work."""
    failing = [finding for finding in result.findings if finding.fails]
    if failing:
        return all(finding.metric in TIMES and finding.is_regression for finding in failing)
    return result.outcome == "passed"


def _only_time(run: Measurement, rate: str) -> Measurement:
    """A rate is stored as a row of its own, and judged as a part of its call."""
    run = replace(run, work=None, memory=None)
    return replace(run, samples=(), rates={rate: run.samples}) if rate else run


def _with_time(anchor: Anchor, timed: list[Measurement], tolerance: float) -> Anchor:
    """Add the time that a benchmark is held to, once enough runs have settled it."""
    if timed:
        runs, found = time_anchor(timed, tolerance)
        stored = timed[-1].anchor
        if len(runs) >= ANCHOR_RUNS or (stored and stored.seconds == found.seconds):
            return replace(anchor, seconds=found.seconds, commit=found.commit)
    return anchor


def _memory_baseline(oldest_first: Sequence[Result], tolerance: float) -> tuple[MemoryUse | None, Anchor]:
    """Return the recent runs' figures or the anchor's, whichever are smaller, and the anchor to hand on."""
    latest = oldest_first[-1]
    baseline, held = {}, {}
    for figure in _ANCHORED:
        sizes = [size for result in oldest_first if (size := getattr(result, figure)) is not None]
        if not sizes:
            continue
        recent = statistics.median_high(sizes[-ANCHOR_RUNS:])
        stored = getattr(latest.anchor, figure, None)
        anchor = statistics.median_high(sizes[:ANCHOR_RUNS]) if stored is None else stored
        baseline[figure.replace("_memory", "")] = min(recent, anchor)
        if stored is not None or len(sizes) >= ANCHOR_RUNS:
            # Losing a lasting improvement is a regression, so the anchor follows it down.
            improved = classify_memory(recent, anchor, tolerance) == "smaller"
            held[figure] = recent if improved else anchor
    if not baseline:
        return None, Anchor(None)
    leftover = max(result.leftover_memory_bytes or 0 for result in oldest_first)
    memory = MemoryUse(**baseline, growth_bytes=latest.growth_bytes_per_call or 0, leftover_bytes=leftover)
    return memory, Anchor(None, **held)
