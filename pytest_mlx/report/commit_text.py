"""What one commit has changed in a benchmark, as timeline and bisect print it."""

from collections.abc import Iterator

from pytest_mlx.report.formatting import one_line
from pytest_mlx.report.line_text import describe_causes
from pytest_mlx.report.verdict_text import describe_interval, describe_times
from pytest_mlx.report.work_text import describe_verdict
from pytest_mlx.results.records import Result


def is_step(result: Result) -> bool:
    return bool(
        result.verdict in ("slower", "faster")
        or result.work_verdict in ("more", "less")
        or result.memory_verdict in ("larger", "smaller")
    )


def describe_result(result: Result) -> Iterator[str]:
    """Yield the benchmark's id, and under it the changes in time, work and memory, and their lines."""
    yield f"  {one_line(result.id)}"
    time = None
    if change := result.change:
        time = f"time: {result.verdict}, {describe_interval(change)}, {describe_times(change, result)}"
    for line in filter(None, [time, describe_verdict(result), result.memory_reason]):
        yield f"    {one_line(line)}"
    yield from (f"    {line}" for line in describe_causes(result.causes))
