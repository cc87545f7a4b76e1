"""A step of a trend in words: what changed, at which commit, and why."""

from collections.abc import Iterator

from pytest_mlx.judge.trends import Step, Trend
from pytest_mlx.judge.verdicts import differences
from pytest_mlx.report.formatting import one_line, signed_percent
from pytest_mlx.report.wording import describe_cause, worded
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Past, Result


def describe_step(trend: Trend, step: Step) -> str:
    """Like "more work (+98.0%) at 2026-01-01, commits c0006..c0007: 1 more Matmul"."""
    point = trend.points[step.index]
    previous = trend.points[step.index - 1] if step.index else None
    place = ", ".join(filter(None, [(point.run.time or "")[:10], _commits(step, point)]))
    causes = "; ".join(_causes(step, previous, point))
    return one_line(f"{', '.join(_changes(step))} at {place}" + (f": {causes}" if causes else ""))


def _changes(step: Step) -> Iterator[str]:
    if step.restart:
        yield "restart"
    if step.paired_time:
        yield f"{'slower' if step.paired_time > 0 else 'faster'} ({signed_percent(step.paired_time)})"
    if step.work:
        yield f"{'more' if step.work > 0 else 'less'} work ({signed_percent(step.work)})"
    if step.memory:
        yield f"{step.memory} memory"
    if step.level_time is not None:
        yield f"time {signed_percent(step.level_time)} (times only, so it may be noise)"


def _commits(step: Step, point: Past) -> str:
    since, until = (commit and commit[:12] for commit in (step.since, step.until))
    if not until:
        return "no commit recorded"
    edited = point.run.dirty and step.until == point.run.commit
    if since and since != until:
        return f"commits {since}..{until}" + (" and uncommitted changes" if edited else "")
    return f"uncommitted changes to {until}" if edited else f"commit {until}" + (" again" if since else "")


def _causes(step: Step, previous: Past | None, point: Past) -> Iterator[str]:
    result, run = point
    if step.restart:
        yield "the workload changed"
    elif step.is_proven:
        explained = worded(Result(result.id, None, findings=(step.counts,))) if step.counts else result
        for cause in explained.causes[:1]:
            yield describe_cause(cause) + (f": {cause.source}" if cause.source else "")
        yield from filter(None, [explained.work_reason])
    elif previous and result.work and result.work.complete and result.work == previous.result.work:
        yield "the work is the same"
    if step.memory and result.memory_reason:
        yield result.memory_reason
    if result.verdict == "new" and result.reason and not step.restart:
        yield result.reason
    if previous is None or step.is_proven:
        return
    if result.against and result.against.commit == step.since and result.verdict == "same":
        yield "measured in turns, the two commits take the same time"
    for texts in differences(Measurement.stored(previous, 0), Measurement.stored(point, 0)).values():
        yield from texts
    if previous.run.method != run.method:
        yield "pytest-mlx's measuring method changed"
