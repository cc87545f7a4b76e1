"""Measuring again before a verdict stands, and the message when it fails a test."""

import shlex
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from pytest_mlx.analysis.baseline import Baseline
from pytest_mlx.analysis.verdicts import Judgement, Rules, judge
from pytest_mlx.report.formatting import duration, percent, signed_percent, significant, size
from pytest_mlx.results.records import Result

ATTEMPTS = 3
INCONCLUSIVE_RUNS_THAT_FAIL = 3
_PAUSE_SECONDS = 1.0


@dataclass
class Patience:
    """A run's allowance of pauses, so that a machine that stays slow does not stall every benchmark."""

    pauses: int = 6
    sleep: Callable[[float], None] = time.sleep

    def pause(self) -> bool:
        if not self.pauses:
            return False
        self.pauses -= 1
        self.sleep(_PAUSE_SECONDS)
        return True


def settle(
    first: Result, measure_again: Callable[[], Result], baseline: Baseline, rules: Rules, patience: Patience
) -> Result:
    """A clean measurement ends the matter. Otherwise the middle one stands, so that no single one decides."""
    attempts = [judge(first, baseline, rules)]
    while attempts[-1].doubtful and len(attempts) < ATTEMPTS:
        if sum(one.result.verdict == "slower" for one in attempts) >= 2:
            break
        if attempts[-1].machine_slow and not patience.pause():
            break
        attempts.append(judge(measure_again(), baseline, rules))
    if not attempts[-1].doubtful:
        return attempts[-1].result
    middle = _middle(attempts).result
    if middle.verdict == "inconclusive" and sum(not one.machine_slow for one in attempts) == ATTEMPTS:
        return judge(middle, baseline, rules, middle_of_three=True).result
    return middle


def _middle(attempts: Sequence[Judgement]) -> Judgement:
    undisturbed = [one for one in attempts if not one.machine_slow]
    slower = [one for one in undisturbed if one.result.verdict == "slower"]
    if len(slower) >= 2:
        undisturbed = slower
    elif slower and len(undisturbed) == 1:  # nothing has confirmed it
        undisturbed = [one for one in attempts if one.machine_slow]
    ranked = sorted(undisturbed or attempts, key=_severity)
    return ranked[(len(ranked) - 1) // 2]


def _severity(attempt: Judgement) -> tuple[int, float]:
    result = attempt.result
    rank = {"inconclusive": 1, "slower": 2}.get(result.verdict or "", 0)
    return rank, result.change.estimate if result.change else 0.0


def with_failure(result: Result, message: str | None) -> Result:
    if not message:
        return result
    return replace(result, failure=f"{result.failure}\n{message}" if result.failure else message)


def history_failure(
    result: Result, baseline: Baseline, fail_on: Collection[str], bare_metal: bool
) -> str | None:
    messages = []
    if result.verdict == "slower":
        messages.append(f"slower: {describe_change(result)}")
    if result.memory_verdict == "larger":
        messages.append(describe_memory(result))
    if result.verdict == "inconclusive":
        streak = baseline.inconclusive_streak + 1
        if bare_metal and streak >= INCONCLUSIVE_RUNS_THAT_FAIL:
            messages.append(f"inconclusive in {streak} runs in a row: {describe_change(result)}")
        elif "inconclusive" in fail_on:
            messages.append(f"inconclusive (--mlx-fail-on): {describe_change(result)}")
    if messages:
        messages.append(f"If this is intended: pytest-mlx accept {shlex.quote(result.id)} --reason=WHY")
    elif result.verdict == "new" and "new" in fail_on and not baseline.accepted_reason:
        messages.append("new (--mlx-fail-on): this machine has no baseline for it; --mlx-save adds one")
    return "\n".join(messages) or None


def describe_change(result: Result) -> str:
    change = result.change
    if change is None:
        return "there is no baseline"
    now, before = duration(result.seconds), duration(change.baseline_seconds)
    if result.bytes:
        now += f" ({significant(result.bytes / result.seconds / 1e9)} GB/s)"
        before += f" ({significant(result.bytes / change.baseline_seconds / 1e9)} GB/s)"
    commit = f"commit {change.baseline_commit[:12]}" if change.baseline_commit else "commit unknown"
    lines = [
        f"{signed_percent(change.estimate)} (interval {signed_percent(change.low)} to "
        f"{signed_percent(change.high)}; tolerance {percent(change.tolerance)})",
        f"now {now}; baseline {before}, from {change.baseline_runs} saved run"
        f"{'s' * (change.baseline_runs != 1)}, {commit}",
        *change.versions,
    ]
    return "\n  ".join([*lines, result.reason] if result.reason else lines)


def describe_memory(result: Result) -> str:
    now, before = result.peak_memory_bytes or 0, result.baseline_memory_bytes or 0
    return f"peak memory is {result.memory_verdict}: {size(now)} against a baseline of {size(before)}"
