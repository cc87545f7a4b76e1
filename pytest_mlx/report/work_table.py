"""The table of counted work and memory, for the Markdown and HTML reports."""

from collections.abc import Callable, Sequence

from pytest_mlx.report import findings
from pytest_mlx.report.formatting import size
from pytest_mlx.report.work_text import flops
from pytest_mlx.results.records import Result

LEGEND = (
    "Work is counted in MLX's graph of one call. Input is the arrays that a call is given, weights included; "
    "peak, how far memory rises during it; retained, what stays in use while its output lives; "
    "cache, MLX's buffer cache after it."
)


def with_work_or_memory(results: Sequence[Result]) -> list[Result]:
    return [
        result
        for result in results
        if result.kind is None and (result.seconds is None or any(_cells(result).values()))
    ]


def work_table(results: Sequence[Result]) -> dict[str, list[str]]:
    """Return the cells under each heading, leaving out a column that would be empty."""
    rows = [_cells(result) for result in results]
    columns = {heading: [row[heading] for row in rows] for heading in (rows[0] if rows else ())}
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def _cells(result: Result) -> dict[str, str]:
    def count(name: str, figure: str, show: Callable[[int], str] = "{:,}".format) -> str:
        if result.work is None:
            return ""
        return show(getattr(result.work, name)) if result.work.knows(figure) else "unknown"

    memory = {
        "Input": result.input_memory_bytes,
        "Peak": result.peak_memory_bytes,
        "Retained": result.retained_memory_bytes,
        "Cache": result.cache_memory_bytes,
    }
    return {
        "Operations": count("operations", "operations"),
        "Waits": count("waits", "operations"),
        "FLOPs": count("flops", "flops", flops),
        "Bytes moved": count("bytes", "bytes", size),
        **{heading: "" if held is None else size(held) for heading, held in memory.items()},
        "Verdict": "" if result.seconds else findings.table([result]).get("Verdict", [""])[0],
    }
