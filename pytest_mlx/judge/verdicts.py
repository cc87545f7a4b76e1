"""The one judge, for the history, --mlx-against, timeline and bisect."""

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_mlx.judge import lines
from pytest_mlx.judge.outputs import compare_outputs
from pytest_mlx.judge.work import Weights, compare_work, nearest
from pytest_mlx.results.measurement import Measurement, workload_differences
from pytest_mlx.results.records import MEMORY, Change, Finding

Side = Sequence[Measurement]
VALUE_WITHHELD = "set"  # stored for a variable whose value could be a secret
_SLACK_BYTES = 64 * 1024  # the allocator rounds each buffer up to a page
# Readings that never repeat, with the least change that is worth naming.
_LOADS = {"load": 1.0, "GPU load": 10.0}
_SLOWER_FIRST_CALL_RATIO, _SLOWER_FIRST_CALL_SECONDS = 2, 0.1


@dataclass(frozen=True)
class Policy:
    weights: Weights
    # Gets both sides' timed measurements and the tolerance. None means that they are too few.
    compare_times: Callable[[Side, Side, float], Change | None]
    fail_on: Collection[str] = ()
    work_tolerance: float | None = None  # unless it is the benchmark's
    stuck: Collection[str] = ()  # the rates, or "" for the call, that may not stay inconclusive once more


def judge(now: Side, base: Side, policy: Policy) -> list[Finding]:
    """Return all that can be said of one benchmark. Each side has a measurement for each process or run."""
    tolerance = min(one.tolerance for one in (*now, *base))  # a change cannot widen its own
    times = list(_times(now, base, policy, tolerance))
    call = next((finding for finding in times if finding.metric == "time"), None)
    work = _work(now, base, policy, tolerance, call)
    findings = [*times, *work, *_memory(now, base, tolerance), *judge_outputs(now, base)]

    if base and base[0].shared_code:
        findings = [_unless_changed(finding, base[0].shared_code) for finding in findings]
    # Without a time, work is the main verdict.
    main = ("time", "rate", "output") if times else ("work", "output")
    findings = [_if_asked(one, policy.fail_on) if one.metric in main else one for one in findings]
    if base:
        findings += _circumstances(now, base, findings)
    if any(finding.status in ("slower", "inconclusive") for finding in times):
        findings += slow_conditions(now[0].conditions)
    return findings


def judge_outputs(now: Side, base: Side) -> list[Finding]:
    """Return the finding on outputs, if both sides have read theirs. A second process repeats them."""
    after, before = ([one.output for one in side[:2] if one.output] for side in (now, base))
    return [compare_outputs(after, before, now[0].code != base[0].code)] if after and before else []


def classify(change: Change) -> str:
    """Return "slower", "faster", "same" or "inconclusive"."""
    if change.estimate > change.tolerance and change.low > 0:
        return "slower"
    if change.estimate < -change.tolerance and change.high < 0:
        return "faster"
    if abs(change.estimate) <= change.tolerance and change.high < 2 * change.tolerance:
        return "same"
    return "inconclusive"


def classify_memory(now: float, base: float, tolerance: float, slack: int = _SLACK_BYTES) -> str:
    if abs(now - base) <= max(tolerance * base, slack):
        return "same"
    return "larger" if now > base else "smaller"


def _times(now: Side, base: Side, policy: Policy, tolerance: float) -> Iterator[Finding]:
    """Yield the finding on the call's time, and one on each rate."""
    if not now[0].samples:
        return
    for name in ("", *now[0].rates):
        after, before = _timed(now, name), _timed(base, name)
        seconds = statistics.median(sample for one in after for sample in one.samples)
        finding = Finding("time", "new", seconds)
        if name:
            finding = replace(finding, metric="rate", name=name, unit=now[0].rate_unit)
        change = policy.compare_times(after, before, tolerance) if before else None
        if change is None:
            yield replace(finding, status="inconclusive" if before else "new")
            continue
        status = classify(change)
        finding = replace(
            finding,
            status=status,
            now=change.seconds,
            base=change.baseline_seconds,
            interval=change,
            fails=status == "slower",
        )
        if status == "inconclusive" and name in policy.stuck and change.estimate > tolerance:
            finding = replace(finding, fails=True, why="stuck")
        if status == "slower" and not name:
            finding = replace(finding, causes=lines.python_causes(after, before, change))
        yield finding


def _timed(side: Side, rate: str) -> list[Measurement]:
    measurements = [one.of_rate(rate) for one in side] if rate else side
    return [one for one in measurements if one.samples]


def _work(now: Side, base: Side, policy: Policy, tolerance: float, time: Finding | None) -> list[Finding]:
    if not now[0].work:
        return []
    finding = compare_work(now, base, policy.weights, policy.work_tolerance or tolerance)
    if time and time.interval and finding.status == "more" and time.interval.high <= tolerance:
        finding = replace(finding, fails=False)  # the clock has ruled out a slowdown
    rates = list(_estimated_rates(finding))
    is_slower = any(one and one.status == "slower" for one in (time, *rates))
    if finding.status in ("more", "less") or finding.fails or (is_slower and finding.status == "same"):
        finding = replace(finding, causes=lines.work_causes(finding, policy.weights))

    if finding.status in ("same", "less") and now[0].first_work and not any(one.fails for one in rates):
        after, before = (
            [replace(one, work=one.first_work) for one in side if one.work] for side in (now, base)
        )
        first = compare_work(after[:1], before[:1], policy.weights, tolerance)
        if first.status == "more":
            causes = lines.work_causes(first, policy.weights)
            return [finding, *rates, replace(first, metric="first_work", fails=False, causes=causes)]
    return [finding, *rates]


def _estimated_rates(work: Finding) -> Iterator[Finding]:
    """Judge each by itself, or a long prompt would hide slower decoding."""
    if work.counts and work.status != "unknown":
        before, after = (one.estimate.rates if one.estimate else {} for one in work.counts)
        for name in filter(before.__contains__, after):
            now, base, status = 1 / after[name], 1 / before[name], "same"
            if abs(now / base - 1) > (work.tolerance or 0):
                status = "slower" if now > base else "faster"
            yield Finding("estimated_rate", status, now, base, fails=status == "slower", name=name)


def _memory(now: Side, base: Side, tolerance: float) -> Iterator[Finding]:
    """Compare each figure at the point where the two sides' processes come nearest each other."""
    explained = False
    for metric in MEMORY:
        after, before = _sizes(now, metric), _sizes(base, metric)
        if not after or not before:
            yield from (Finding(metric, "new", size) for size in after[:1])
            continue
        size, base_size = nearest(after, before)
        is_new_leak = metric == "leak" and not base_size  # however small, it has no end
        status = classify_memory(size, base_size, tolerance, 0 if is_new_leak else _SLACK_BYTES)
        finding = Finding(metric, status, size, base_size, fails=status == "larger", tolerance=tolerance)
        if status == "same" and classify_memory(max(after), min(after), tolerance) != "same":
            finding = replace(finding, status="unknown", why="varies")
        if finding.fails and metric == "total_memory":
            # With another selection, a test makes for itself what earlier ones had left.
            made = max(_sizes(base, "leftover")) - min(_sizes(now, "leftover"))
            if classify_memory(size - made, base_size, tolerance) != "larger":
                finding = replace(finding, status="unknown", fails=False, why="selection")
        if finding.fails and not explained:
            finding = replace(finding, causes=lines.memory_causes(now, base, metric))
            explained = bool(finding.causes)
        yield finding


def _sizes(side: Side, metric: str) -> list[float]:
    field = "growth_bytes" if metric == "leak" else f"{metric.removesuffix('_memory')}_bytes"
    sizes = (getattr(one.memory, field) for one in side if one.memory)
    return [size for size in sizes if size is not None]


def _unless_changed(finding: Finding, shared_code: tuple[str, ...]) -> Finding:
    """Code that agrees with itself shows nothing."""
    if finding.status in ("same", "inconclusive"):
        return replace(finding, status="unknown", why="same_code", details=shared_code)
    return finding


def _if_asked(finding: Finding, fail_on: Collection[str]) -> Finding:
    """Apply --mlx-fail-on. Another MLX starts a new baseline, and so must not fail."""
    is_unknown = finding.status == "unknown" and finding.why != "other_mlx"
    if ("inconclusive" if is_unknown else finding.status) in fail_on:
        return replace(finding, fails=True)
    return finding


def _circumstances(now: Side, base: Side, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield what else differs between the sides."""
    after, before = now[0], base[-1]
    if after.tolerance > before.tolerance:
        yield Finding("gate", "tolerance", after.tolerance, before.tolerance)
    statuses = {finding.status for finding in findings if finding.metric in ("time", "work")}
    counted = next((one for one in base if one.work), before)
    if counted.code and after.code and counted.code != after.code:
        if "less" in statuses:
            yield Finding("gate", "shrunk")
        elif "more" in statuses:
            yield Finding("note", "edited")
    elif counted.device and (names := workload_differences(counted, after)):
        yield Finding("gate" if "less" in statuses else "note", "arguments", details=names)
    for metric, texts in differences(before, after).items():
        yield Finding(metric, "changed", details=texts)

    if before.first_call_seconds:
        seconds, base_seconds = (min(one.first_call_seconds or 0 for one in side) for side in (now, base))
        slowdown = next((one.interval.estimate for one in findings if one.interval), 0)
        expected = base_seconds * max(1, 1 + slowdown)
        if seconds > max(_SLOWER_FIRST_CALL_RATIO * expected, expected + _SLOWER_FIRST_CALL_SECONDS):
            yield Finding("first_time", "slower", seconds, base_seconds)


def differences(before: Measurement, after: Measurement) -> dict[str, tuple[str, ...]]:
    """Return the "versions" and "conditions" that differ, each like "MLX 0.32.4 -> 0.32.5"."""
    found = {
        "versions": tuple(
            f"{name} {before.versions[name]} -> {version}"
            for name, version in after.versions.items()
            if before.versions.get(name, version) != version
        ),
        "conditions": tuple(
            f"{name} {before.conditions.get(name, 'unset')} -> {after.conditions.get(name, 'unset')}"
            for name in before.conditions | after.conditions
            if _differs(name, before.conditions.get(name), after.conditions.get(name))
        ),
    }
    return {kind: texts for kind, texts in found.items() if texts}


def _differs(name: str, before: str | None, after: str | None) -> bool:
    if before is None or after is None:
        return name not in _LOADS
    if name in _LOADS:
        try:
            return abs(float(after.removesuffix("%")) - float(before.removesuffix("%"))) >= _LOADS[name]
        except ValueError:
            return False
    # Beside a withheld value, the other is one that an earlier release stored, and may be a secret.
    return before != after and VALUE_WITHHELD not in (before, after)


def slow_conditions(conditions: Mapping[str, str]) -> list[Finding]:
    """Return a note on each condition that is known to slow a machine."""
    validation = any(
        conditions.get(name, "0") != "0" for name in ("METAL_DEVICE_WRAPPER_TYPE", "MTL_DEBUG_LAYER")
    )
    known = {
        "battery": conditions.get("power") == "battery",
        "low_power": "low power mode" in conditions,
        "validation": validation,
    }
    return [Finding("note", status) for status in known if known[status]]
