"""An estimate in words."""

from pytest_mlx.counting.work import Estimate
from pytest_mlx.hardware.info import GIB
from pytest_mlx.report.formatting import Columns, duration, one_line, significant
from pytest_mlx.results.records import Finding, Result


def describe_estimate(result: Result, ranges: bool = False) -> str:
    """Like "12.1 s; generation 9.10 to 7.80 tokens/s (estimated); needs 44.0 of 51.8 GB"."""
    found = result.estimate
    if not (found and found.seconds and found.seconds_range):
        return "not estimated" if found else ""
    changed = {
        one.name: one.base for one in result.findings if one.metric == "estimated_rate" and one.is_step
    }
    parts = [duration(found.seconds) + f" ({' to '.join(map(duration, found.seconds_range))})" * ranges]
    for name, rate in found.rates.items():
        before = f"{significant(1 / base)} to " if (base := changed.get(name)) else ""
        within = f" ({' to '.join(map(significant, found.rate_ranges[name]))})" * ranges
        parts.append(f"{one_line(name)} {before}{significant(rate)} {one_line(found.unit)}/s{within}")
    text = f"{'; '.join(parts)} (estimated)"
    return (
        f"{text}; needs {memory_share(found.memory_bytes, found.limit_bytes)}" if found.memory_bytes else text
    )


def describe_fit(finding: Finding) -> str:
    machine, smallest, *_ = *finding.details, "", ""
    what = "its largest array is" if finding.why else "it needs"
    share = memory_share(finding.now or 0, finding.base or 0)
    other = f"The smallest Mac that it fits is the {smallest}" if smallest else "It fits no Mac"
    return f"it does not fit {machine}: {what} {share} (estimated). {other}"


def chip_columns(found: Estimate) -> Columns:
    """Return the benchmark across the chip table, by heading."""
    speeds = found.chips.values()
    columns = {"chip": list(found.chips), "time": [duration(speed.seconds) for speed in speeds]}
    for name in found.rates:
        cells = [significant(speed.rates[name]) if name in speed.rates else "" for speed in speeds]
        columns[one_line(f"{name} {found.unit}/s")] = cells
    if found.memory_bytes:
        columns["fits"] = [f"from {speed.memory_gb:g} GB" if speed.memory_gb else "no" for speed in speeds]
    return columns


def memory_share(nbytes: float, limit_bytes: float) -> str:
    """In the GB of a Mac's name, which are GiB."""
    return f"{significant(nbytes / GIB)} of {significant(limit_bytes / GIB)} GB"
