"""What a process has measured of one benchmark: what a worker sends, and what the judge compares."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_mlx.counting.estimate import with_memory
from pytest_mlx.counting.work import Work
from pytest_mlx.measure.memory_use import MemoryUse
from pytest_mlx.measure.stopping import relative_spread
from pytest_mlx.profiling.profile import FunctionTime, Profile
from pytest_mlx.results.outputs import Output
from pytest_mlx.results.records import MEMORY, Anchor, Finding, Past, Result


@dataclass(frozen=True)
class Measurement:
    """A figure is None, or has no samples, if this process did not take it."""

    id: str
    tolerance: float
    device: str | None = None
    workload: dict[str, str] = field(default_factory=dict)
    code: str | None = None  # a digest of the benchmark's own code

    samples: tuple[float, ...] = ()  # seconds per call, one a round
    rates: dict[str, tuple[float, ...]] = field(default_factory=dict)  # seconds per item, likewise
    rate_unit: str | None = None
    calls: int = 1  # in a round
    refills: tuple[float, ...] = ()  # the seconds of the single calls between a paired run's turns
    first_call_seconds: float | None = None
    warmup_seconds: float | None = None
    unevaluated: bool = False  # whether the calls left work that the samples lack

    work: Work | None = None
    first_work: Work | None = None
    memory: MemoryUse | None = None
    functions: tuple[FunctionTime, ...] | None = None
    profile: Profile | None = None
    output: Output | None = field(default=None, compare=False)  # the first call's; never stored

    commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    conditions: dict[str, str] = field(default_factory=dict)
    shared_code: tuple[str, ...] = ()  # files of the other side that ran in place of this side's own
    anchor: Anchor | None = None  # a saved run's

    def of_rate(self, name: str) -> "Measurement":
        return replace(self, samples=self.rates.get(name, ()), refills=())

    @classmethod
    def stored(cls, past: Past, tolerance: float, rates: Sequence[Result] = ()) -> "Measurement":
        """Return what a stored result and the rows of its rates hold. Its own tolerance comes first."""
        result, run = past
        memory = None
        if result.peak_memory_bytes is not None:
            memory = MemoryUse(
                result.peak_memory_bytes,
                growth_bytes=result.growth_bytes_per_call or 0,
                leftover_bytes=result.leftover_memory_bytes or 0,
                retained_bytes=result.retained_memory_bytes,
                total_bytes=result.total_memory_bytes,
            )
        return cls(
            result.id,
            tolerance if result.tolerance is None else result.tolerance,
            result.device,
            result.workload,
            result.code,
            samples=samples_of(result),
            rates={rate_name(rate): samples_of(rate) for rate in rates},
            rate_unit=rates[0].unit if rates else None,
            work=result.work,
            first_work=result.first_work or result.work,
            memory=memory,
            functions=result.functions,
            commit=run.commit,
            versions=run.versions,
            conditions=run.conditions,
            anchor=result.anchor,
        )


def samples_of(result: Result) -> tuple[float, ...]:
    """Return samples whose median is the result's time, which is all that some files have."""
    if not (result.samples and result.seconds):
        return (result.seconds,) if result.seconds else ()
    scale = result.seconds / statistics.median(result.samples)
    return tuple(scale * sample for sample in result.samples)


def rate_name(result: Result) -> str:
    """Return the name of the rate in this row; "" for the benchmark's own row."""
    return result.id.removeprefix(f"{result.rate_of}::") if result.rate_of else ""


def to_results(measured: Measurement, findings: Sequence[Finding] = ()) -> list[Result]:
    """Return the benchmark's row, and then one for each of its rates."""
    findings, work, memory = list(findings), measured.work, measured.memory
    if measured.unevaluated:
        findings.append(Finding("note", "unevaluated"))
    if memory and memory.lacks_total:
        findings.append(Finding("total_memory", "unknown", why="no_total"))
    if work and work.no_metal:
        findings.append(Finding("note", "no_metal", details=work.no_metal))

    def row(name: str, samples: tuple[float, ...]) -> Result:
        own = tuple(one for one in findings if (one.name if one.metric != "estimated_rate" else "") == name)
        result = Result(
            measured.id, None, measured.device, workload=measured.workload, code=measured.code, findings=own
        )
        if not samples:
            return result
        return replace(
            result,
            seconds=statistics.median(samples),
            samples=samples,
            rounds=len(samples),
            calls_per_sample=measured.calls,
            spread=round(relative_spread(samples), 6),
        )

    call = replace(
        row("", measured.samples), work=work, functions=measured.functions, profile=measured.profile
    )
    if (first := measured.first_work) and replace(first, repeatable=True) != work:
        call = replace(call, first_work=first)
    if measured.samples:
        call = replace(
            call, first_call_seconds=measured.first_call_seconds, warmup_seconds=measured.warmup_seconds
        )
    if memory:
        call = replace(
            call,
            peak_memory_bytes=memory.peak_bytes,
            total_memory_bytes=memory.total_bytes,
            input_memory_bytes=memory.input_bytes,
            retained_memory_bytes=memory.retained_bytes,
            cache_memory_bytes=memory.cache_bytes,
            leftover_memory_bytes=memory.leftover_bytes,
            growth_bytes_per_call=memory.growth_bytes,
            leak_bytes_per_call=memory.leak_bytes,
        )
    if work and work.estimate and memory:
        call = _with_estimate(call, work, memory)
    rates = [
        replace(
            row(name, samples),
            id=f"{measured.id}::{name}",
            rate_of=measured.id,
            items=1,
            unit=measured.rate_unit,
            items_per_second=1 / statistics.median(samples),
        )
        for name, samples in measured.rates.items()
    ]
    return [call, *rates]


def _with_estimate(result: Result, work: Work, memory: MemoryUse) -> Result:
    assert work.estimate is not None
    found, findings = with_memory(work.estimate, work, memory.total_bytes), list(result.findings)
    if found.seconds is None:
        # All that is known of its memory is a lower bound.
        result = replace(result, peak_memory_bytes=None, total_memory_bytes=None)
        findings = [one for one in findings if one.metric not in MEMORY]
        findings.append(Finding("estimate", "unknown", why="not_estimated", details=work.missing))
    elif work.missing:
        findings.append(Finding("note", "partly_known", details=work.missing))
    if found.lacks and found.seconds:
        findings.append(Finding("estimate", "unknown", why="no_clock", details=found.lacks))
    if found.made_up:
        findings.append(Finding("note", "made_up", details=found.made_up))
    if found.fits is False:
        fit = Finding("fit", "over", found.memory_bytes, found.limit_bytes, fails=True)
        if (found.memory_bytes or 0) <= found.limit_bytes:
            fit = replace(fit, now=work.largest_bytes, base=found.buffer_bytes, why="buffer")
        findings.append(replace(fit, details=(found.machine, found.smallest_mac or "")))
    work = replace(work, estimate=replace(work.estimate, chips={}))
    return replace(result, estimate=found, work=work, findings=tuple(findings))


def same_benchmark(one: Result | Measurement, other: Result | Measurement) -> bool:
    """Return whether two runs of one id can be compared.

    While the benchmark's own code stays the same, other arguments or declared sizes are the library's doing.
    """
    if None in (one.device, other.device):  # pytest-benchmark records neither device nor workload
        return True
    differing = workload_differences(one, other)
    if one.code and one.code == other.code:
        return not any(name.startswith(("device", "parameter ", "workload ")) for name in differing)
    return not differing


def workload_differences(one: Result | Measurement, other: Result | Measurement) -> tuple[str, ...]:
    before, after = ({"device": side.device, **side.workload} for side in (one, other))
    return tuple(name for name in before | after if before.get(name) != after.get(name))
