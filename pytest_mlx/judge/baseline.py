"""Which saved runs a benchmark is judged against."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_mlx.judge.reasons import Reason, failed_on_time, regressions
from pytest_mlx.results.records import Acceptance, Past, Result, parse_time

BASELINE_RUNS = 30
_MAX_RUNS_READ = 200  # of a benchmark that keeps failing, or is seldom timed


@dataclass(frozen=True)
class Baseline:
    timed: tuple[Past, ...] = ()  # the runs that its time is compared with, the oldest first
    counted: tuple[Past, ...] = ()  # likewise for work and memory, which untimed runs have too
    unresolved_runs: int = 0  # the latest ones that were inconclusive and over the tolerance
    acceptances: tuple[str, ...] = ()
    accepted_reason: str | None = None  # set if an acceptance has cut off earlier runs


def find_baseline(
    newest_first: Iterable[Past], acceptances: Sequence[Acceptance] = (), with_times: bool = True
) -> Baseline:
    """Take the runs since the last acceptance, less failed tests and a regression that still stands."""
    honoured = {acceptance.name for acceptance in acceptances}
    missed: list[Acceptance] = []

    def since_acceptance() -> Iterator[Past]:
        started_anew = False
        for past in itertools.islice(newest_first, _MAX_RUNS_READ):
            if honoured.issubset(past.result.acceptances):
                if _can_serve(past.result):
                    honoured.update(past.result.acceptances)  # deleting the file does not undo it
                    started_anew = (past.result.verdict or past.result.memory_verdict) == "new"
                    yield past
                continue
            missed[:] = [one for one in acceptances if one.name not in past.result.acceptances]
            # Otherwise it is a late run of a commit from before the acceptance.
            if started_anew or any(parse_time(past.run.time) < parse_time(one.time) for one in missed):
                return

    for_counts, for_times = itertools.tee(since_acceptance())
    counted = list(itertools.islice(for_counts, BASELINE_RUNS))
    timed, unresolved = _timed_runs(
        past for past in (for_times if with_times else ()) if past.result.seconds is not None
    )
    reason = "; ".join(acceptance.reason for acceptance in missed) or None
    return Baseline(timed, tuple(reversed(counted)), unresolved, tuple(sorted(honoured)), reason)


def _timed_runs(newest_first: Iterator[Past]) -> tuple[tuple[Past, ...], int]:
    """Return the runs for a time's baseline, and how many of the latest are unresolved."""
    slow, earlier = _split_slow_tail(newest_first)
    runs = [*reversed(earlier + list(itertools.islice(newest_first, BASELINE_RUNS - 1))), *reversed(slow)]
    if failed := [past for past in slow if failed_on_time(past.result)]:
        good = runs[: runs.index(failed[-1])]
        # One run cannot hold out against two: it may have been lucky.
        runs = runs if len(good) == 1 and len(slow) > 1 else good
    unresolved = itertools.takewhile(lambda past: past.result.verdict == "inconclusive", slow)
    return tuple(runs[-BASELINE_RUNS:]), len(list(unresolved))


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


def _can_serve(result: Result) -> bool:
    """A test that failed for anything but its time may have done other work."""
    if set(regressions(result)) - {Reason.SLOWER}:
        return False
    return result.outcome == "passed" or failed_on_time(result)
