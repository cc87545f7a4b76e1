"""Findings against fixed limits, which need no baseline."""

from dataclasses import replace
from typing import NamedTuple

from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Finding, Result


class Peak(NamedTuple):
    """A device's published bandwidth."""

    gbs: float
    floor_gbs: float  # the lowest bin's, when the bin is uncertain
    source: str


def memory_limit(peak_bytes: int, leak_bytes: int, limit: int | None) -> list[Finding]:
    findings = []
    if limit is not None and peak_bytes > limit:
        findings.append(Finding("max_memory", "over", peak_bytes, limit, fails=True))
    if limit is not None and leak_bytes:
        findings.append(Finding("max_memory", "leak", leak_bytes, limit, fails=True))
    return findings


def efficiency_limit(result: Result, least: float | None, peak: Peak | None) -> list[Finding]:
    """Hold it against the peak; or the measured ceiling, if none is known or compute is the bound."""
    if least is None or result.seconds is None:
        return []
    share, why = result.ceiling_efficiency, "ceiling"
    if peak and result.bandwidth_gbs and result.bound != "compute":
        share, why = result.bandwidth_gbs / peak.floor_gbs, "peak"
    if share is None:
        return [Finding("min_efficiency", "unchecked", fails=True)]
    return [Finding("min_efficiency", "under", share, least, fails=True, why=why)] if share < least else []


def bandwidth_limit(kernel: str, gbs: float, floor: float | None, peak: Peak | None) -> list[Finding]:
    """Check a built-in kernel's rate against the peak, and against a share of it."""
    if peak is None:
        return []
    finding = Finding("bandwidth", "impossible", gbs, peak.gbs, fails=True, details=(kernel, peak.source))
    if gbs > IMPOSSIBLE_SHARE * peak.gbs:
        return [replace(finding, tolerance=IMPOSSIBLE_SHARE)]
    if floor and gbs < floor * peak.floor_gbs:
        return [replace(finding, status="under", base=peak.floor_gbs, tolerance=floor)]
    return []
