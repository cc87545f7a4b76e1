"""Which saved runs a benchmark is judged against."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_mlx.results.records import Acceptance, Past, Result, parse_time

BASELINE_RUNS = 30
_MAX_RUNS_READ = 200  # of a benchmark that keeps failing


@dataclass(frozen=True)
class Baseline:
    runs: tuple[Past, ...] = ()  # the oldest first
    unresolved_runs: int = 0  # the latest ones that were inconclusive and over the tolerance
    acceptances: tuple[str, ...] = ()
    accepted_reason: str | None = None  # set while an acceptance is what leaves `runs` empty


def find_baseline(newest_first: Iterable[Past], acceptances: Sequence[Acceptance] = ()) -> Baseline:
    """Take the runs since the last acceptance, less failed tests and a regression that still stands."""
    honoured = {one.name for one in acceptances}
    missed: list[Acceptance] = []

    def since_acceptance() -> Iterator[Past]:
        started_anew = False
        for past in itertools.islice(newest_first, _MAX_RUNS_READ):
            if honoured.issubset(past.result.acceptances):
                if _has_valid_time(past.result):
                    honoured.update(past.result.acceptances)  # deleting the file does not undo it
                    started_anew = past.result.verdict == "new"
                    yield past
                continue
            missed[:] = [one for one in acceptances if one.name not in past.result.acceptances]
            # Otherwise it is a late run of a commit from before the acceptance.
            if started_anew or any(parse_time(past.run.time) < parse_time(one.time) for one in missed):
                return

    candidates = since_acceptance()
    slow, earlier = _split_slow_tail(candidates)
    runs = [*reversed(earlier + list(itertools.islice(candidates, BASELINE_RUNS - 1))), *reversed(slow)]
    failed = [one for one in slow if one.result.verdict == "slower" or one.result.outcome != "passed"]
    if failed:
        good = runs[: runs.index(failed[-1])]
        # One run cannot hold out against two: it may have been lucky.
        runs = runs if len(good) == 1 and len(slow) > 1 else good
    unresolved = sum(1 for _ in itertools.takewhile(lambda one: one.result.verdict == "inconclusive", slow))
    reason = None if runs else "; ".join(one.reason for one in missed) or None
    return Baseline(tuple(runs[-BASELINE_RUNS:]), unresolved, tuple(sorted(honoured)), reason)


def _split_slow_tail(newest_first: Iterator[Past]) -> tuple[list[Past], list[Past]]:
    """Return the latest runs that were over the tolerance, and the one before them.

    Any slow run before that one was followed by a usual time, so it counts as noise.
    """
    slow: list[Past] = []
    for past in newest_first:
        if not _was_slow(past.result):
            return slow, [past]
        slow.append(past)
    return slow, []


def _was_slow(result: Result) -> bool:
    over = result.change is not None and result.change.estimate > result.change.tolerance
    return result.verdict == "slower" or (result.verdict == "inconclusive" and over)


def _has_valid_time(result: Result) -> bool:
    """A test that failed for anything but its time may have done other work."""
    failed_on_time = result.verdict in ("slower", "inconclusive") and result.failure is not None
    passed = result.outcome == "passed" or failed_on_time or result.verdict == "slower"
    failed_on_work = result.work_verdict == "more" and result.outcome != "passed"
    return passed and result.memory_verdict != "larger" and not failed_on_work
