"""From a result and its baseline to a verdict."""

import itertools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pytest_mlx.analysis.baseline import Baseline
from pytest_mlx.analysis.estimates import FEW_RUNS, Estimate
from pytest_mlx.analysis.views import Views, compute_views
from pytest_mlx.report.formatting import signed_percent
from pytest_mlx.results.records import Anchor, Change, Result

LARGE_CHANGE = 0.2  # the least that counts with fewer than FEW_RUNS saved runs
_UNEVEN_SHARE = 0.3
_MUCH_SLOWER = math.log(1.5)
_HANDOVER_CONTROLS = ("latency", "dispatch")  # their work passes between threads
_SUITE_SPREADS = 5  # three would do for normal noise; a shared machine's has longer tails
_MEMORY_SLACK_BYTES = 64 * 1024


@dataclass(frozen=True)
class Rules:
    tolerance: float
    benchmarks: int = 1  # how many are judged in this run
    versions: Mapping[str, str] = field(default_factory=dict)
    large_change: float = LARGE_CHANGE
    saving: bool = False
    suite_spread: float = 0.0  # of the built-in kernels, between this machine's recent runs


@dataclass(frozen=True)
class Judgement:
    result: Result  # with its verdicts
    doubtful: bool = False  # another measurement could change the verdict
    machine_slow: bool = False


def judge(result: Result, baseline: Baseline, rules: Rules, middle_of_three: bool = False) -> Judgement:
    result = replace(result, acceptances=baseline.acceptances)
    if not baseline.good:
        reason = baseline.accepted_reason and f"accepted: {baseline.accepted_reason}"
        memory = None if result.peak_memory_bytes is None else "new"
        return Judgement(replace(result, verdict="new", memory_verdict=memory, reason=reason or None))

    few = len(baseline.good) < FEW_RUNS
    asked = rules.tolerance if result.tolerance is None else result.tolerance
    tolerance = max(asked, rules.large_change) if few else asked
    threshold = math.log1p(tolerance)
    views = compute_views(
        result, baseline, rules.versions.get("MLX"), tolerance, rules.benchmarks, middle_of_three
    )
    shown = views.relative or views.absolute
    # The built-in suite measures the machine itself, so it is never credited for a slow control.
    if result.kind:
        margin = max(views.absolute.margin, _SUITE_SPREADS * rules.suite_spread)
        shown = replace(views.absolute, margin=margin)
    # The first saved runs teach what speeds are usual. If a lucky first run shut the rest out, none would.
    usual = views.usual_speed or (few and rules.saving)
    held = shown is views.relative and abs(shown.change) < threshold / 2
    machine_slow = not (usual and held) and _machine_slow(views, threshold, built_in=bool(result.kind))
    verdict, reason = _verdict(views, shown, threshold, machine_slow)
    memory_verdict, baseline_memory = _memory_verdict(result, baseline, views.anchor, asked)

    judged = replace(
        result,
        verdict=verdict,
        reason=reason,
        change=_change(shown, baseline, views.anchor, tolerance, rules.versions),
        memory_verdict=memory_verdict,
        baseline_memory_bytes=baseline_memory,
        anchor=views.anchor,
    )
    near = not few and all(one.change > threshold / 2 for one in (shown, views.relative or shown))
    doubtful = near or verdict in ("slower", "inconclusive") or memory_verdict == "larger"
    return Judgement(judged, doubtful, machine_slow and verdict == "inconclusive")


def _machine_slow(views: Views, threshold: float, built_in: bool) -> bool:
    """Whether the time rose, and the control accounts for that."""
    absolute, control = views.absolute, views.control
    if control is None or not absolute.rose(threshold):
        return False
    explains_most = control.rose(threshold / 2) and control.change > absolute.change / 2
    # There is a control only within one MLX version, where a built-in kernel's code cannot have changed.
    if built_in and explains_most:
        return True
    if views.relative:
        # A much slower machine slows two workloads unevenly, unless they were seen to keep in step. Even that
        # proves nothing of work that loses its second core to a neighbour.
        uneven = control.rose(_MUCH_SLOWER) and (
            not views.in_step or views.control_name in _HANDOVER_CONTROLS
        )
        explained = max(threshold, _UNEVEN_SHARE * control.change) if uneven else threshold
        return control.change > threshold / 2 and not views.relative.rose(explained)
    return explains_most


def _verdict(views: Views, shown: Estimate, threshold: float, machine_slow: bool) -> tuple[str, str | None]:
    absolute, steadiest = views.absolute, views.relative or views.absolute
    control = views.control and (
        f"the {views.control_name} control workload's time changed by "
        f"{signed_percent(math.expm1(views.control.change))}"
    )
    if machine_slow:
        return "inconclusive", f"the machine itself is slow: {control}"
    # A control that sped up alone raises the ratio too, unless the two are known to move together.
    if views.in_step or absolute.change + absolute.margin > threshold:
        if shown.rose(threshold) and steadiest.rose(threshold):
            allowed = shown is views.relative and views.control and abs(views.control.change) > threshold / 2
            return "slower", f"{control}, which is allowed for" if allowed else None
        if min(shown.change, steadiest.change) > threshold:
            return "inconclusive", "the runs vary too much to tell this change from noise"
    if shown.fell(threshold) and absolute.change < 0 and steadiest.change < -threshold:
        return "faster", None
    return "same", None


def _change(
    estimate: Estimate,
    baseline: Baseline,
    anchor: Anchor | None,
    tolerance: float,
    versions: Mapping[str, str],
) -> Change:
    latest = baseline.good[-1].run
    anchor = anchor if estimate.anchored else None
    return Change(
        estimate=math.expm1(estimate.change),
        low=math.expm1(estimate.change - estimate.margin),
        high=math.expm1(min(estimate.change + estimate.margin, 100)),
        tolerance=tolerance,
        baseline_seconds=anchor.seconds
        if anchor
        else statistics.median(past.result.seconds for past in baseline.good),
        baseline_runs=len(baseline.good),
        baseline_commit=anchor.commit if anchor else latest.commit,
        versions=version_changes(latest.versions, versions),
    )


def version_changes(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(
        f"{name} {before[name]} -> {new}" for name, new in after.items() if before.get(name, new) != new
    )


def _memory_verdict(
    result: Result, baseline: Baseline, anchor: Anchor | None, tolerance: float
) -> tuple[str | None, int | None]:
    peak = result.peak_memory_bytes
    peaks = [
        past.result.peak_memory_bytes for past in baseline.good if past.result.peak_memory_bytes is not None
    ]
    if peak is None or not peaks:
        return None if peak is None else "new", None
    level = statistics.median_high(peaks)
    if anchor and anchor.peak_memory_bytes is not None:
        level = min(level, anchor.peak_memory_bytes)
    # A peak that differs from call to call, or from run to run, has to move further.
    wander = max(one.peak_memory_wander or 0 for one in (result, *(past.result for past in baseline.good)))
    moves = [abs(after - before) for before, after in itertools.pairwise(peaks)]
    between_runs = 3 * statistics.median_low(moves) if len(moves) > 1 else 0
    allowed = max((tolerance + 2 * wander) * level, between_runs, _MEMORY_SLACK_BYTES)
    return "larger" if peak > level + allowed else "smaller" if peak < level - allowed else "same", level
