"""The calls that are made after timing to explain it: a profile of Python, and --mlx-profile."""

from dataclasses import replace

from pytest_mlx.judge.verdicts import Verdict
from pytest_mlx.bench.benchmark import Benchmark
from pytest_mlx.bench.session import Benchmarking
from pytest_mlx.profiling.functions import slowest_functions
from pytest_mlx.profiling.profile import Profile
from pytest_mlx.profiling.run import profile_workload
from pytest_mlx.results.records import Result


def with_profiles(result: Result, verdict: Verdict, session: Benchmarking, benchmark: Benchmark) -> Result:
    """Return the result with the profiles that it needs. A paired run has made its own."""
    is_slower = verdict.time == "slower" and verdict.baseline_functions is not None
    if session.options.save or (is_slower and verdict.functions is None):
        result = replace(result, functions=slowest_functions(benchmark.workload, 2 if is_slower else 1))
    if not session.options.profile:
        return result
    profile, ceilings = (
        verdict.profile or profile_lines(session, benchmark),
        session.ceilings(benchmark.target),
    )
    if any(stack.seconds for stack in profile.stacks) and benchmark.work.knows("bytes"):
        dtypes = {line.dtypes[0] for line in benchmark.work.by_line.values() if line.flops}
        gflops = {dtype: rate for dtype in sorted(dtypes) if (rate := ceilings.gflops(dtype))}
        profile = replace(profile, ceiling_bandwidth_gbs=ceilings.bandwidth_gbs(), ceiling_gflops=gflops)
    return replace(result, profile=profile)


def profile_lines(session: Benchmarking, benchmark: Benchmark) -> Profile:
    work, dispatch = benchmark.work, session.ceilings(benchmark.target).dispatch
    return profile_workload(
        benchmark.workload, work.operations, dispatch.of_call(work.operations, work.waits)
    )
