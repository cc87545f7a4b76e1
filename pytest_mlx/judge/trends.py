"""Each benchmark's past on one machine: its steps, and the levels of its time between them."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_mlx.judge.lines import work_causes
from pytest_mlx.judge.work import compare_work, weights_for
from pytest_mlx.results.measurement import Measurement, same_benchmark
from pytest_mlx.results.records import Change, Finding, Past, Result, Run

SMALLEST_WORK_STEP = 0.01  # a count has no noise, so this only keeps trifles out
SMALLEST_STEP = math.log1p(0.05)
_CONFIRMING_RUNS = 3
_LEVEL_RUNS = 15  # a level is set by its first runs, so that a slow drift ends it too
_LARGE_STEP = math.log1p(0.2)
_STEP_TO_SIGMA = 1.4826 / math.sqrt(2)


class Level(NamedTuple):
    """The timed points from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    seconds: float
    noise: float  # two standard deviations between runs, as a fraction


@dataclass(frozen=True)
class Step:
    """What changed at one point of a trend. A change is a fraction: 0.1 is 10% more."""

    index: int
    since: str | None  # the last commit without the change
    until: str | None  # the first that is known to have it
    restart: bool = False  # the workload changed, so nothing can be compared
    work: float | None = None  # in estimated cost
    counts: Finding | None = None  # if `work` comes from two runs, rather than the result's own verdict
    paired_time: float | None = None  # from two sides measured in turns
    memory: str | None = None  # "larger" or "smaller"
    level_time: float | None = None  # between the times of separate runs, which may be noise

    @property
    def is_proven(self) -> bool:
        """Return whether it rests on more than the times of separate runs."""
        return bool(self.work or self.paired_time or self.memory)


class Trend(NamedTuple):
    id: str
    points: list[Past]
    levels: list[Level]
    steps: list[Step]  # the proven ones first, and the latest first among each kind


def build_trends(oldest_first: Iterable[Run]) -> list[Trend]:
    """Take the runs of one machine and device, as sources.by_machine groups them."""
    series: dict[object, list[Past]] = {}
    for run in oldest_first:
        for result in run.results:
            # A simulated machine has counts, but its times are another's.
            if (result.seconds and not run.hardware.simulated) or (result.work and not result.seconds):
                series.setdefault((result.id, result.device), []).append(Past(result, run))
    return list(map(_trend, series.values()))


def _trend(points: list[Past]) -> Trend:
    known = (_known_step(points, index) for index in range(len(points)))
    steps = {step.index: step for step in known if step}
    levels = list(_levels(points, [index for index, step in steps.items() if _moves_time(step)]))
    for before, level in itertools.pairwise(levels):
        if not any(_moves_time(steps[at]) for at in range(before.stop, level.start + 1) if at in steps):
            commits = points[before.stop - 1].run.commit, points[level.start].run.commit
            step = steps.get(level.start, Step(level.start, *commits))
            steps[level.start] = replace(step, level_time=level.seconds / before.seconds - 1)
    ordered = sorted(steps.values(), key=lambda step: (not step.is_proven, -step.index))
    return Trend(points[-1].result.id, points, levels, ordered)


def _known_step(points: Sequence[Past], index: int) -> Step | None:
    """Return the step that a point's workload, count or verdicts show, if any."""
    result, run = points[index]
    previous = points[index - 1] if index else None
    base = _base(result)
    if previous and base == _base(previous.result):
        base = None  # a second run against one base says what changed since the first
    memory = result.memory_verdict if result.memory_verdict in ("larger", "smaller") else None
    if base:
        work = result.work_change if result.work_verdict in ("more", "less") else None
        time = result.change.estimate if result.change and result.verdict in ("slower", "faster") else None
        if work or time or memory:
            return Step(index, base, run.commit, work=work, paired_time=time, memory=memory)
    if previous is None:
        return None
    since, before = previous.run.commit, previous.result
    if not same_benchmark(before, result):
        return Step(index, since, run.commit, restart=True)
    counts = _changed_counts(previous, points[index])
    time = _between(before.change, result.change) if _base(result) and not base else None
    if memory == before.memory_verdict:
        memory = None
    if not (counts or time or memory):
        return None
    # Work that the base does too came with a commit that has no run of its own.
    in_base = base and base != since and abs(result.work_change or 0) < SMALLEST_WORK_STEP
    until = base if in_base and result.work_verdict == "same" else run.commit
    work = counts.change if counts else None
    return Step(index, since, until, work=work, counts=counts, paired_time=time, memory=memory)


def _base(result: Result) -> str | None:
    return result.against.commit if result.against else None


def _changed_counts(previous: Past, point: Past) -> Finding | None:
    before, now = previous.result, point.result
    if now.work is None or now.work is before.work or previous.run.method != point.run.method:
        return None
    weights = weights_for(now.device, point.run.hardware)
    after, base = ([Measurement.stored(past, 0)] for past in (point, previous))
    finding = compare_work(after, base, weights, SMALLEST_WORK_STEP)
    if finding.status not in ("more", "less"):
        return None
    return replace(finding, causes=work_causes(finding, weights))


def _between(before: Change | None, now: Change | None) -> float | None:
    """Return the change between two with one base, if it is over the tolerance and their intervals part."""
    if not (before and now) or (now.low <= before.high and before.low <= now.high) or before.estimate <= -1:
        return None
    change = (1 + now.estimate) / (1 + before.estimate) - 1
    return change if abs(change) > now.tolerance else None


def _moves_time(step: Step) -> bool:
    return step.restart or step.paired_time is not None or abs(step.work or 0) > SMALLEST_STEP


def _levels(points: Sequence[Past], cuts: list[int]) -> Iterator[Level]:
    """Cut the times where a step is known, and only then look for others, so that noise cannot move one."""
    times = {index: point.result.seconds for index, point in enumerate(points) if point.result.seconds}
    last = points[-1].result
    confirmed = last.verdict in ("slower", "faster") or (last.verdict == "new" and bool(last.acceptances))
    noise = noise_of(list(times.values()))
    for start, stop in itertools.pairwise([0, *cuts, len(points)]):
        indices = [index for index in range(start, stop) if index in times]
        seconds = [times[index] for index in indices]
        found = find_steps(seconds, confirmed and stop == len(points), noise)
        for first, end in itertools.pairwise([0, *found, len(indices)] if indices else []):
            band = min(0.99, -math.expm1(-2 * noise_of(seconds[first:end])))
            yield Level(indices[first], indices[end - 1] + 1, statistics.median(seconds[first:end]), band)


def noise_of(seconds: Sequence[float]) -> float:
    """The standard deviation of the logarithm, from successive differences, which steps barely touch."""
    moves = [abs(math.log(after / before)) for before, after in itertools.pairwise(seconds)]
    return _STEP_TO_SIGMA * statistics.median_low(moves) if moves else 0.0


def find_steps(seconds: Sequence[float], last_is_confirmed: bool, noise: float) -> list[int]:
    """The index of the first run of each new level. One odd run is no step, unless a verdict confirms it."""
    values = [math.log(one) for one in seconds]
    steps: list[int] = []
    start = 0
    for index in range(1, len(values)):
        settled = values[start : min(index, start + _LEVEL_RUNS)]
        level = statistics.median(settled)
        ahead = [value - level for value in values[index : index + _CONFIRMING_RUNS]]
        if len(ahead) == 1 and not last_is_confirmed:
            break
        step = statistics.median(ahead)
        least = max(SMALLEST_STEP, 4 * noise * math.sqrt(1 / 2 + 2 / len(settled)) + noise)
        if len(settled) < 2 or (len(ahead) < _CONFIRMING_RUNS and not last_is_confirmed):
            least = max(least, _LARGE_STEP)
        if abs(step) > least and all(one / step > 0.5 for one in ahead):
            start = _beginning(values, index, start + 1, level, step)
            steps.append(start)
    return steps


def _beginning(values: Sequence[float], index: int, earliest: int, level: float, step: float) -> int:
    """Noise can hide a small step for some runs: go back to the split that fits the two levels best."""
    best, best_fit, fit = index, 0.0, 0.0
    for candidate in range(index - 1, max(earliest, index - 4 * _LEVEL_RUNS) - 1, -1):
        fit += min(1.0, (values[candidate] - level) / step) - 0.4
        if fit > best_fit:
            best, best_fit = candidate, fit
    return best
