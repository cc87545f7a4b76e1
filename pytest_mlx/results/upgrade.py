"""Bringing the records of earlier releases up to date, as they are read."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_mlx.counting.work import FIGURES
from pytest_mlx.results.measurement import rate_name
from pytest_mlx.results.records import Cause, Finding, Result


def upgrade(result: Result) -> Result:
    """Return a stored result as this release would have written it."""
    if result.findings:
        return result
    # A count did not say which figures it lacked.
    if result.work and not result.work.complete and not result.work.unknown:
        result = replace(result, work=replace(result.work, unknown=frozenset(FIGURES)))
    findings = list(_findings(result))
    if result.failure and not any(finding.fails for finding in findings):
        findings.append(Finding("limit", "failed", fails=True, details=(result.failure,)))
    return replace(result, findings=tuple(findings))


def _findings(result: Result) -> Iterator[Finding]:
    """Yield what the keys for verdicts say, which were all that a result had."""

    def causes(*kinds: str) -> tuple[Cause, ...]:
        return tuple(cause for cause in result.causes if cause.kind in kinds)

    change = result.change
    if change:
        change = replace(change, paired=result.against is not None)
        if change.versions or change.conditions:
            yield Finding("versions", "changed", details=change.versions + change.conditions)
    if result.verdict:
        yield Finding(
            "rate" if result.rate_of else "time",
            result.verdict,
            causes=causes("python"),
            now=(change and change.seconds) or result.seconds,
            base=change.baseline_seconds if change else None,
            interval=change,
            name=rate_name(result),
            unit=result.unit,
            fails=result.verdict == "slower",
        )
    if result.work_verdict or result.work_reason:
        slowdown_ruled_out = change is not None and change.high <= change.tolerance
        yield Finding(
            "work",
            result.work_verdict or "unknown",
            causes=causes("promotion", "work"),
            now=1 + (result.work_change or 0),
            base=1,
            details=_text(result.work_reason),
            fails=result.work_verdict == "more" and not slowdown_ruled_out,
        )
    if result.memory_verdict:
        yield Finding(
            "peak_memory",
            result.memory_verdict,
            causes=causes("memory"),
            now=result.peak_memory_bytes,
            base=result.baseline_memory_bytes,
            details=_text(result.memory_reason),
            fails=result.memory_verdict == "larger",
        )
    if result.reason:
        yield Finding("note", "stored", details=(result.reason,))


def _text(reason: str | None) -> tuple[str, ...]:
    return (reason,) if reason else ()
