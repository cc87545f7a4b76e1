"""Warnings for a benchmark that probably does not measure what its author meant."""

from collections.abc import Iterator

from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.counting.count import count_workload
from pytest_mlx.judge.work import known_figure, weights_for
from pytest_mlx.report.formatting import rate, significant
from pytest_mlx.report.wording import describe, describe_leak
from pytest_mlx.results.records import IMPOSSIBLE_SHARE, Result

_BEYOND_CACHES_BYTES = 2**30
_CONSTANTS_BYTES = 1024  # building a graph allocates its Python numbers
_MISDECLARED_RATIO = 2
_GROWTH = 1.05
_RECOUNTS = 4  # counts in random order rise four times running once in 120
_IMPOSSIBLE_CEILINGS = 30  # beyond any cache, and any number of CPU streams


def warnings_for(benchmark: Benchmark, result: Result) -> Iterator[str | None]:
    is_counted = result.work is not None and result.work.operations > 0
    if not is_counted:
        yield unseen_work(benchmark, result.peak_memory_bytes or 0)
    for finding in result.findings:
        if finding.status == "unevaluated":
            yield f"{describe(finding)}. Have the function return or evaluate the arrays that it updates."
    if result.leak_bytes_per_call:
        yield (
            f"{describe_leak(result.leak_bytes_per_call)}. "
            "If that is state which should grow, pass it as an argument, and reset it in `setup`."
        )
    is_over_peak = (result.efficiency or 0) > IMPOSSIBLE_SHARE and (result.bytes or 0) >= _BEYOND_CACHES_BYTES
    if is_over_peak or (result.ceiling_efficiency or 0) > _IMPOSSIBLE_CEILINGS:
        yield (
            f"{rate(result)} is beyond what this device can do: check the declared bytes and flops, "
            "and that the function computes its result rather than a view of an earlier one"
        )
    flops = known_figure(result.work, "flops") if is_counted else None
    if (
        result.flops
        and flops is not None
        and not flops / _MISDECLARED_RATIO <= result.flops <= flops * _MISDECLARED_RATIO
    ):
        yield f"flops is declared as {result.flops:,}, but MLX's graph for one call has {flops:,}"
    if result.seconds:
        yield growing_work(benchmark, result)


def unseen_work(benchmark: Benchmark, peak_bytes: int, subject: str = "the function") -> str | None:
    if peak_bytes > _CONSTANTS_BYTES:
        return None
    work = count_workload(benchmark.workload)  # a reduction takes as little memory as a constant
    if work.operations or not work.complete:
        return None
    if benchmark.first.arrays:
        return (
            f"{subject} returns arrays that are already computed, so no MLX work is timed. "
            "Build the result inside it: mlx_benchmark(lambda: a @ b)."
        )
    return (
        f"no MLX work can be seen in {subject}. MLX is lazy: return the arrays that it computes, "
        "or pass the state that it changes as an argument."
    )


def growing_work(benchmark: Benchmark, result: Result) -> str | None:
    """Count again after the timing. Work that only varies, as a sampler's may, does not keep rising."""
    if result.work is None or result.work.repeatable:
        return None
    weights = weights_for(result.device, benchmark.target.hardware)
    first = weights.of_work(result.work)
    reached = _GROWTH * first
    for _ in range(_RECOUNTS):
        if (cost := weights.of_work(count_workload(benchmark.workload))) < reached:
            return None
        reached = cost
    return (
        f"the work grows with each call, to {significant(reached / first)} times the first count, so the "
        "median depends on how many calls were made. Reset the state, such as a KV cache, in `setup`."
    )
