"""Findings in words. Failures, reports and commands all take theirs from here."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_mlx.counting.work import FIGURES, Advice, Work
from pytest_mlx.report import work_text
from pytest_mlx.report.estimate_text import describe_fit
from pytest_mlx.report.formatting import (
    Rate,
    counted,
    duration,
    one_line,
    percent,
    signed_percent,
    significant,
    size,
)
from pytest_mlx.report.output_text import describe_output
from pytest_mlx.results.records import (
    BETTER,
    COMPARED,
    DIFFERENT,
    MEMORY,
    WORSE,
    Cause,
    Change,
    Finding,
    Result,
    typeable,
)

Lines = list[str | Cause]
DIFFERENCES = ("versions", "conditions")
_LEAST_SAVING = 0.02  # of advice
_MEMORY_ORDER = ("larger", "unknown", "smaller", "same", "new")

# By a finding's `why`, or else its status. {0} and {1} are its details, and {all} is all of them.
_SENTENCES = {
    # Why it is unknown.
    "same_code": "not compared: both sides ran the same code, the change's version of {all}",
    "other_device": "not compared: it ran on the {0}, and the base on the {1}",
    "varies": "{metric} was not compared: it differs between processes, as with data that no seed reaches",
    "small": "FLOPs or bytes grew, but fixed costs hide that at this size: use --mlx-estimate at full size",
    "selection": "total memory was not compared: in the baseline, an earlier test made some of its arrays",
    "no_total": "total memory is unknown: an older thread uses MLX, or the graph cannot be read",
    "lost": "work was not compared: the base's count has figures that this one lacks",
    "other_mlx": "work was not compared: it was counted with another MLX, device or cost rules",
    "unknown": "work was not compared",
    # Why it is new.
    "new": "new (--mlx-fail-on): it has no baseline; --mlx-save adds one, in a run without this flag",
    "accepted": "accepted: {0}",
    "other_method": "its saved runs are of another pytest-mlx or device, so a new baseline starts",
    "absent": "the base has no such benchmark",
    "base_skipped": "the base skipped it ({0})",
    "cannot_run": "it cannot run on {0}: {1}",
    # What a change has done to its own gate.
    "skipped": "the baseline has it, and this run skipped it ({0})",
    "deselected": "the base selects it, and the change does not",
    "dropped": "no longer in the project",
    "output_tolerance": "its output_tolerance was changed from {0} to {1}; the stricter applies",
    "workload": "its workload was changed, so it is not compared with the baseline's: {all}",
    "shrunk": "its own code was edited, and asks for less work than it did",
    "not_estimated": "it cannot be estimated, because {all}",
    "no_clock": "no estimate for the rate {all}: it does not come from a clock of Python's time module",
    # Notes.
    "partly_known": "its estimate is only partly known, and counts bytes alone where {all}",
    "made_up": "it read values that were not computed, and may take another path with real ones, at {all}",
    "no_metal": "{all} asked for Metal and got no: --mlx-estimate takes the Metal branches",
    "edited": "its own code was edited, which may be the cause",
    "arguments": "its own code is the same, but its inputs are not: {all}",
    "apart": "whole processes took turns, which cancels less noise, because two copies do not fit in memory "
    "or the sides' benchmarks differ in order",
    "unevaluated": "the calls left work unevaluated, which these figures lack",
    "battery": "it runs on battery",
    "low_power": "low power mode is on",
    "validation": "Metal's validation layer is on",
    "no_change": "No tracked file differs from the base, so both sides ran the same code: "
    "to judge the last commit, use --mlx-against=HEAD~1",
    "same_packages": "{all} changed, but both sides ran with this environment's packages: "
    "to measure a change of dependencies, add --mlx-against-python",
    "unchecked": "min_efficiency cannot be checked: there is no peak, and no ceiling could be measured",
}


def describe(finding: Finding) -> str:
    """Return a finding as a sentence. Further lines may follow, with its figures."""
    metric, status, details = finding.metric, finding.status, finding.details
    now, base = finding.now or 0, finding.base or 0
    if finding.interval and status != "unknown":
        return _describe_time(finding, finding.interval)
    if metric == "work" and status != "new" and finding.why != "same_code":
        return _describe_work(finding)
    match metric, status:
        case "leak", "larger" if not base:
            return (
                f"memory leak: {size(now)} more stays in use after every call, and none did in the baseline"
            )
        case _, "larger" | "smaller" if not details:
            return f"{_noun(metric)} is {status}: {size(now)} against a baseline of {size(base)}"
        case "first_work", _:
            return f"the first call, which is not judged, does {percent(now / base - 1)} more work"
        case "first_time", _:
            return f"the first call, which is not judged, takes {duration(now)}, was {duration(base)}"
        case "gate", "tolerance":
            return f"its tolerance was widened to {percent(now)}; the baseline's {percent(base)} applies"
        case "max_memory", "over":
            return (
                f"peak memory is {size(now)} ({now:,.0f} bytes), "
                f"over max_memory of {size(base)} ({base:,.0f} bytes)"
            )
        case "max_memory", "leak":
            return f"{describe_leak(now)}, so it passes any max_memory in the end"
        case "min_efficiency", "under":
            limit = "the peak" if finding.why == "peak" else "the ceiling measured in this run"
            return f"its rate is {percent(now)} of {limit}; min_efficiency is {percent(base)}"
        case "output" | "agreement", _ if finding.why != "same_code":
            return describe_output(finding)
        case "estimated_rate", _ if status != "new":
            rates = f"{significant(1 / base)} to {significant(1 / now)}"
            return f"{finding.name} is {status}: {rates} a second (estimated)"
        case "fit", _:
            return describe_fit(finding)
        case "bandwidth", _:
            return _describe_bandwidth(finding, now, base)
    sentence = _SENTENCES.get(finding.why or status, "{all}")
    return sentence.format(*details, "", "", all=", ".join(details), metric=_noun(metric))


def explain(findings: Iterable[Finding]) -> Lines:
    """Return what there is to say of these, the failing ones first, each followed by its source lines."""
    news = sorted(filter(_is_news, findings), key=lambda finding: not finding.fails)
    lines: Lines = [*_describe_trade(news)]
    for finding in news:
        first, *rest = describe(finding).split("\n")
        if first not in lines:
            lines += [first, *finding.causes, *(f"  {line}" for line in rest)]
    return lines


def plain(lines: Lines) -> list[str]:
    """Return them as text. A cause takes two lines: how much and where, then the source and its change."""
    text = []
    for line in lines:
        if isinstance(line, str):
            text.append(one_line(line))
        else:
            source = "      ".join(filter(None, (line.source, line.detail)))
            text += [f"  {describe_cause(line)}", f"      {one_line(source)}"]
    return text


def _places(work: Work | None, advice: Advice) -> set[tuple[str, ...]]:
    """A mistake stays the same one if its line is moved, or edited within its function."""
    line = work.by_line.get(advice.line) if work else None
    function = (advice.line.rpartition(":")[0], line.function) if line else (advice.source,)
    return {(advice.kind, advice.source), (advice.kind, *function)}


def worded(result: Result) -> Result:
    """Return a result with the keys that follow from its findings. Call it once, when they are complete."""
    is_slower = any(finding.status == "slower" and finding.metric in COMPARED for finding in result.findings)
    findings = tuple(_with_words(finding, is_slower) for finding in result.findings)
    by_metric = {finding.metric: finding for finding in findings}
    nothing = Finding("", "")
    time, work = by_metric.get("time") or by_metric.get("rate", nothing), by_metric.get("work", nothing)
    memory = [finding for finding in findings if finding.metric in MEMORY]
    counts = next((finding.counts for finding in result.findings if finding.metric == "work"), None)
    base_peak = by_metric.get("peak_memory", nothing).base
    is_compared = counts is not None and work.status != "unknown"
    known = {key for one in counts[0].advice for key in _places(counts[0], one)} if counts else set()
    advice = [
        replace(one, introduced=is_compared and known.isdisjoint(_places(result.work, one)))
        for one in (result.work.advice if result.work else ())
        if one.saving >= _LEAST_SAVING
    ]

    change = time.interval
    if change:
        change = replace(change, **{name: by_metric.get(name, nothing).details for name in DIFFERENCES})  # type: ignore[arg-type]
    notes = [one for one in findings if one.why == "same_code" or one.metric not in (*COMPARED, *DIFFERENCES)]
    reasons = _describe_trade(findings) + [describe(one) for one in notes if not one.fails and _is_news(one)]
    outputs = {one.status for one in findings if one.metric in ("output", "agreement")}
    changed_memory = (describe(finding) for finding in memory if finding.status in (*WORSE, *BETTER))
    failure = plain(explain(findings)) if any(finding.fails for finding in findings) else []
    if result.is_regression:
        failure.append(f"If this is intended: {accept_command(result.id)}")
    # Counted work explains a slowdown better than a profile of Python does.
    likeliest = sorted(
        findings,
        key=lambda finding: (not finding.fails, finding.metric != "work" or finding.status == "same"),
    )
    return replace(
        result,
        findings=findings,
        verdict=time.status or None,
        change=change,
        reason="; ".join(dict.fromkeys(filter(None, reasons))) or None,
        memory_verdict=min((one.status for one in memory), key=_MEMORY_ORDER.index, default=None),
        baseline_memory_bytes=None if base_peak is None else round(base_peak),
        memory_reason="; ".join(changed_memory) or None,
        work_verdict=work.status or None,
        work_change=work.change if is_compared else None,
        work_compared=tuple(
            name for name in FIGURES if is_compared and all(one.knows(name) for one in counts or ())
        ),
        work_reason="; ".join(work.details) or None,
        output_verdict=next((status for status in ("broken", "changed", "same") if status in outputs), None),
        advice=tuple(advice),
        causes=tuple(cause for finding in likeliest for cause in finding.causes),
        failure="\n".join(failure) or None,
    )


def verdicts(result: Result) -> list[str]:
    """Return the words for a result, the most pressing first, like ["slower", "more work", "failed"]."""
    compared = [finding for finding in result.findings if finding.metric in COMPARED]
    regressions = [label(finding) for finding in compared if finding.is_regression]
    outcome = [] if result.outcome == "passed" else [result.outcome]
    # The first is on time, or else on work, and stands for the others where they have no news.
    others = [label(one) for one in compared if one is compared[0] or one.is_step or one.status == "unknown"]
    words = regressions + others + outcome if regressions else outcome + others
    return list(dict.fromkeys(words))


def label(finding: Finding) -> str:
    if finding.status in DIFFERENT:
        return f"{finding.status} output"
    if finding.status in ("more", "less"):
        return f"{finding.status} work"
    if finding.status in ("larger", "smaller"):
        return f"{finding.status} memory"
    return finding.status


def describe_cause(cause: Cause) -> str:
    """Like "17% more work at sample_utils.py:215, in apply_top_p"."""
    within = f", in {cause.function}" if cause.function else ""
    return one_line(f"{cause.amount} at {cause.file or cause.path}:{cause.line}{within}")


def describe_interval(change: Change) -> str:
    """Like "+12.0% (+3.1% to +21.7%)"."""
    return (
        f"{signed_percent(change.estimate)} ({signed_percent(change.low)} to {signed_percent(change.high)})"
    )


def describe_leak(bytes_per_call: float) -> str:
    return f"memory leak: {size(bytes_per_call)} more stays in use after every call"


def accept_command(result_id: str) -> str:
    return f"pytest-mlx accept {shlex.quote(typeable(result_id))} --reason=WHY"


def time_or_rate(finding: Finding, seconds: float) -> str:
    """Return one of a finding's times; for a rate, as a rate."""
    if finding.metric == "rate" and seconds:
        return str(Rate(1 / seconds, f"{one_line(finding.unit or '')}/s"))
    return duration(seconds)


def _is_news(finding: Finding) -> bool:
    by_mean = finding.interval and finding.interval.median is not None
    return any(
        (finding.fails, by_mean, finding.details, finding.status not in ("same", "new", "inconclusive"))
    )


def _with_words(finding: Finding, is_slower: bool) -> Finding:
    """Put words in place of the counts and lines, which are too large to store with every finding."""
    details = finding.details
    if finding.counts and finding.metric == "work" and finding.why != "same_code":
        details = work_text.describe_counts(*finding.counts, explain=is_slower or finding.status != "same")
    return replace(finding, counts=None, details=details, causes=tuple(map(_worded_cause, finding.causes)))


def _worded_cause(cause: Cause) -> Cause:
    before, after = cause.before, cause.after
    match cause.kind:
        case "work":
            amount = f"{percent(abs(cause.size))} {'more' if cause.size > 0 else 'less'} work"
            detail = work_text.describe_line(before, after)
        case "promotion" if after:
            amount = f"{after.result_dtype} begins"
            detail = f"gives {after.result_dtype}, was {before.result_dtype}" if before else "new"
        case "python":
            amount = f"up to {duration(cause.size)} more Python"  # cProfile slows it
            was = duration(cause.base_seconds) if cause.base_seconds else "too short to list"
            detail = f"own time under cProfile: {duration(cause.base_seconds + cause.size)}, was {was}"
        case "memory" | "retained":
            when = "at the peak" if cause.kind == "memory" else "after the call"
            amount, detail = f"about {size(cause.size)} more {when}", ""
        case "broken":
            amount, detail = "it begins", ""
        case "wait":
            amount, detail = "a new wait", ""
        case _:
            amount, detail = "the edit", f"leads to {cause.leads_to}"
    line = after or before
    function = f"{cause.function} (backward pass)" if line and line.backward else cause.function
    return replace(cause, amount=amount, detail=detail, function=function, before=None, after=None)


def _describe_time(finding: Finding, change: Change) -> str:
    title = finding.status
    if finding.why == "stuck":
        title += " and over the tolerance in three runs in a row"
    elif finding.fails and title == "inconclusive":
        title += " (--mlx-fail-on)"
    commit = f"commit {change.baseline_commit[:12]}" if change.baseline_commit else None
    if change.paired:
        base = "base"
        source = f"{change.baseline_runs} pairs of processes, {commit or 'in the other environment'}"
    else:
        base = "baseline"
        source = f"{counted(change.baseline_runs, 'saved run')}, {commit or 'commit unknown'}"
    now = time_or_rate(finding, change.baseline_seconds * (1 + change.estimate))
    before = time_or_rate(finding, change.baseline_seconds)
    per_item = " in time per item" if finding.metric == "rate" else ""
    fastest = "fastest round " if change.statistic == "fastest" else ""
    text = (
        f"{title}: {signed_percent(change.estimate)}{per_item} (interval {signed_percent(change.low)} to "
        f"{signed_percent(change.high)}; tolerance {percent(change.tolerance)})\n"
        f"{fastest}now {now}; {base} {before}, from {source}"
    )
    if change.median is not None:
        median = signed_percent(change.median)
        text += f"\njudged by the mean of all calls, because a few take much longer (the median is {median})"
    return text


def _describe_work(finding: Finding) -> str:
    details = "; ".join(finding.details)
    if finding.status == "same":
        return details
    if finding.status == "unknown":
        title = _SENTENCES.get(finding.why, _SENTENCES["unknown"]).format("", "", all="", metric="work")
    else:
        title = f"{finding.status} work: {signed_percent(finding.change or 0)} in estimated cost"
        if finding.tolerance is not None:
            title += f" (tolerance {percent(finding.tolerance)})"
        if finding.commit:
            title += f", against commit {finding.commit[:12]}"
    return f"{title}\n{details}".strip()


def _describe_bandwidth(finding: Finding, gbs: float, peak_gbs: float) -> str:
    kernel, source, *_ = *finding.details, "", ""
    share = finding.tolerance or 0
    peak = describe_peak(peak_gbs, source)
    found = f"{kernel} measured {significant(gbs)} GB/s, {percent(gbs / peak_gbs)} of {peak}"
    if finding.status == "impossible":
        return (
            f"measuring error: {found}; expected at most {percent(share)}.\n"
            "Likely causes: this machine's peak is too low; the arrays fit in a cache; work was skipped."
        )
    return (
        f"{found}; expected at least {significant(share * peak_gbs)} GB/s ({percent(share)}).\n"
        "Likely causes: other work uses the device or its memory; heat; this machine's peak is too high."
    )


def describe_peak(gbs: float, source: str) -> str:
    return f"the {gbs:g} GB/s peak (from {source})"


def _describe_trade(findings: Sequence[Finding]) -> list[str]:
    """Like ["38% faster; 24% more memory"]. Empty unless one thing has improved and another has worsened."""

    def changes(statuses: tuple[str, ...], amount: str) -> Iterator[str]:
        for finding in findings:
            if finding.status in statuses and finding.metric in COMPARED and finding.change is not None:
                what = finding.status
                if label(finding) != what:
                    what = f"{amount} {_noun(finding.metric)}"
                yield f"{percent(abs(finding.change))} {what}"

    gains, losses = ", ".join(changes(BETTER, "less")), ", ".join(changes(WORSE, "more"))
    return [f"{gains}; {losses}"] if gains and losses else []


def _noun(metric: str) -> str:
    return metric.replace("_", " ")
