"""What fails a user's benchmark whatever the history says, and what earns it a warning."""

from pytest_mlx.bench.benchmark_options import BenchmarkOptions
from pytest_mlx.bench.peak import Peak
from pytest_mlx.report.formatting import binding_limit, percent, rate, significant, size
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Result
from vllm_mlx.measure.workload import FirstCall, Workload

_BEYOND_CACHES_BYTES = 2**30
_CONSTANTS_BYTES = 1024  # building a graph allocates its Python numbers
_IMPOSSIBLE_CEILINGS = 30  # beyond any cache, and any number of CPU streams


def failure(options: BenchmarkOptions, result: Result, peak: Peak | None) -> str | None:
    messages = [
        memory_failure(options, result.peak_memory_bytes or 0),
        _efficiency_failure(options, result, peak),
    ]
    if options.max_memory is not None and result.leak_bytes_per_call:
        messages.append(f"{_leak(result)}, so it passes any max_memory in the end")
    return "\n".join(filter(None, messages)) or None


def memory_failure(options: BenchmarkOptions, peak_bytes: int) -> str | None:
    if options.max_memory is None or peak_bytes <= options.max_memory:
        return None
    return (
        f"peak memory is {size(peak_bytes)} ({peak_bytes:,} bytes), "
        f"over max_memory of {size(options.max_memory)} ({options.max_memory:,} bytes)"
    )


def _efficiency_failure(options: BenchmarkOptions, result: Result, peak: Peak | None) -> str | None:
    if options.min_efficiency is None:
        return None
    if peak and result.bandwidth_gbs and result.bound != "compute":
        share = result.bandwidth_gbs / peak.floor_gbs
        limit = f"the peak of {significant(peak.floor_gbs)} GB/s"
    elif result.ceiling_efficiency is not None:
        share, limit = result.ceiling_efficiency, "the ceiling measured in this run"
    else:
        return "min_efficiency cannot be checked: there is no peak, and no ceiling could be measured"
    if share >= options.min_efficiency:
        return None
    return (
        f"{rate(result)} is {percent(share)} of {limit}; min_efficiency is {percent(options.min_efficiency)}"
        + (f". The work is bound by {result.bound}." if binding_limit(result) else "")
    )


def warnings_for(workload: Workload, first: FirstCall, result: Result) -> list[str]:
    messages = [unseen_work(workload, first, result.peak_memory_bytes or 0, result.dispatch_seconds)]
    if result.leak_bytes_per_call:
        messages.append(f"{_leak(result)}. If that is state which should grow, pass it as an argument.")
    if (result.efficiency or 0) > IMPOSSIBLE_SHARE and (result.bytes or 0) >= _BEYOND_CACHES_BYTES:
        messages.append(f"{rate(result)} is more than the {result.device}'s peak: check the declared bytes")
    elif (result.ceiling_efficiency or 0) > _IMPOSSIBLE_CEILINGS:
        messages.append(
            f"{rate(result)} is far beyond what this device can do: check the declared bytes and flops, "
            "and that the function computes its result rather than a view of an earlier one"
        )
    return [message for message in messages if message]


def _does_work(workload: Workload, peak_bytes: int, dispatch_seconds: float | None) -> bool:
    if peak_bytes > _CONSTANTS_BYTES:
        return True
    # A reduction that the function evaluates itself takes as little memory as a constant, but it waits.
    for _ in range(3):
        pending, seconds = workload.inspect_call()
        if pending or not peak_bytes or seconds < (dispatch_seconds or 0) / 2:
            return pending > 0
    return True


def unseen_work(
    workload: Workload,
    first: FirstCall,
    peak_bytes: int,
    dispatch_seconds: float | None,
    subject: str = "the function",
) -> str | None:
    if _does_work(workload, peak_bytes, dispatch_seconds):
        return None
    if first.arrays:
        return (
            f"{subject} returns arrays that are already computed, so no MLX work is timed. "
            "Build the result inside it: mlx_benchmark(lambda: a @ b)."
        )
    return (
        f"no MLX work can be seen in {subject}. MLX is lazy: return the arrays that it computes, "
        "or pass the state that it changes as an argument."
    )


def _leak(result: Result) -> str:
    return f"memory leak: {size(result.leak_bytes_per_call or 0)} more stays in use after every call"
