"""From a Measurement to a Result: rates, shares of the limits, and what bounds the work."""

import statistics
from dataclasses import replace

from pytest_mlx.bench.ceilings import Ceilings
from pytest_mlx.bench.peak import Peak
from pytest_mlx.results.records import Result
from vllm_mlx.measure.controls import DISPATCH_OPERATIONS
from vllm_mlx.measure.device import Target
from vllm_mlx.measure.stopping import relative_spread
from vllm_mlx.measure.timing import Measurement
from vllm_mlx.measure.workload import FirstCall


def to_result(result_id: str, target: Target, timing: Measurement) -> Result:
    samples = tuple(map(_rounded, timing.samples))
    seconds = statistics.median(samples)
    ratios = {name: timing.ratios_to(name) for name in timing.controls}
    latency = timing.controls.get("latency")
    return Result(
        id=result_id,
        seconds=seconds,
        device=target.name,
        samples=samples,
        rounds=len(samples),
        calls_per_sample=timing.calls_per_sample,
        spread=_rounded(timing.spread),
        warmup_seconds=_rounded(timing.warmup_seconds),
        dispatch_seconds=_rounded(statistics.median(latency)) if latency else None,
        peak_memory_bytes=timing.memory.peak_bytes,
        peak_memory_wander=_rounded(timing.memory.wander),
        leak_bytes_per_call=timing.memory.leak_bytes,
        control_seconds={name: _rounded(seconds / statistics.median(one)) for name, one in ratios.items()},
        control_spread={name: _rounded(relative_spread(one)) for name, one in ratios.items()},
        control_response={name: tuple(round(one, 4) for one in timing.response_to(name)) for name in ratios},
    )


def with_rates(result: Result, peak: Peak | None) -> Result:
    bandwidth = result.bytes / result.seconds / 1e9 if result.bytes else None
    return replace(
        result,
        bandwidth_gbs=bandwidth,
        gflops=result.flops / result.seconds / 1e9 if result.flops else None,
        tokens_per_second=result.tokens / result.seconds if result.tokens else None,
        peak_bandwidth_gbs=peak.gbs if peak and bandwidth else None,
        efficiency=bandwidth / peak.gbs if peak and bandwidth else None,
    )


def with_roofline(result: Result, first: FirstCall, ceilings: Ceilings) -> Result:
    """The bound is whichever limit alone would take the longest."""
    bandwidth = ceilings.bandwidth_gbs() if result.bytes else None
    gflops = ceilings.gflops(first.dtype) if result.flops else None
    least_seconds = {}
    if result.bytes and bandwidth:
        least_seconds["memory"] = result.bytes / bandwidth / 1e9
    if result.flops and gflops:
        least_seconds["compute"] = result.flops / gflops / 1e9
    longest = max(least_seconds.values(), default=None)

    dispatch = _dispatch_seconds(result, first.operations)
    # With nothing declared to set against it, dispatch has to explain half of the time.
    if dispatch and dispatch > (result.seconds / 2 if longest is None else max(longest, result.seconds / 10)):
        least_seconds["dispatch"] = dispatch
    return replace(
        result,
        ceiling_bandwidth_gbs=bandwidth,
        ceiling_gflops=gflops,
        ceiling_efficiency=longest and longest / result.seconds,
        bound=max(least_seconds, key=least_seconds.__getitem__, default=None),
    )


def _dispatch_seconds(result: Result, operations: int) -> float | None:
    latency, chain = result.dispatch_seconds, result.control_seconds.get("dispatch")
    if latency is None or chain is None:
        return None
    per_operation = max(0.0, chain - latency) / (DISPATCH_OPERATIONS - 1)
    return min(result.seconds, latency + per_operation * max(0, operations - 1))


def _rounded(value: float) -> float:
    """Six digits keep stored files small, and are far finer than any timing."""
    return float(f"{value:.6g}")
