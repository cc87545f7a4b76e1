"""Results in the formats of other tools."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_mlx.judge.work import known_figure
from pytest_mlx.machine import describe
from pytest_mlx.report.formatting import Rate, declared_rates, memory_figures
from pytest_mlx.report.work_text import describe_unknown
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.sources import counted_for

BENCHER_MAX_NAME_BYTES = 1024
# A spreadsheet runs such text, quoted or not, unless an apostrophe leads.
_FORMULA = r"[\t\r]|\s*[=+@-]"
# Another tool cannot be told that a count is unknown or varies, so it gets none then.
_COUNTS = ("operations", "flops", "bytes", "waits")
_ESTIMATE_COLUMNS = ("machine", "memory_bytes", "limit_bytes", "fits", "seconds")
_RESULT_COLUMNS = (
    "id",
    "test",
    "group",
    "rate_of",
    "device",
    "outcome",
    "verdict",
    "work_verdict",
    "memory_verdict",
    "output_verdict",
    "seconds",
    "spread",
    "bandwidth_gbs",
    "efficiency",
    "gflops",
    "tokens_per_second",
    "items_per_second",
    "unit",
)


def github_action_benchmark(run: Run, results: Iterable[Result], metric: str) -> str:
    """A file has one direction: "time" is customSmallerIsBetter, "rate" is customBiggerIsBetter."""
    entries = []
    for result in results:
        figures = [Rate(_nanoseconds(result) or 0, "ns")]
        if metric == "rate":
            # Not by what bounds the work, which may differ from run to run: a series must keep its unit.
            figures = declared_rates(replace(result, bound=None))
        if figures and figures[0].value:
            value, unit, _ = figures[0]
            spread = {} if result.spread is None else {"range": f"± {value * result.spread:.3g}"}
            entries.append(
                {"name": result.id, "unit": unit, "value": value, **spread, "extra": describe(run.hardware)}
            )
    if not entries:
        raise ValueError(
            f"no result has a {metric}: --metric=rate needs declared bytes, flops, tokens, items or rates, "
            "and counts and memory need --format=bencher or csv"
        )
    return _json(entries)


def bencher(results: Iterable[Result]) -> str:
    benchmarks = {}
    for result in results:
        time = _nanoseconds(result)
        figures = {
            "latency": time,
            "bandwidth": result.bandwidth_gbs,
            "gflops": result.gflops,
            "tokens-per-second": result.tokens_per_second,
            "items-per-second": result.items_per_second,
            **{f"{name}-memory": size for name, size in memory_figures(result).items()},
            **{f"work-{name}": known_figure(result.work, name) for name in _COUNTS},
        }
        measures = {name: {"value": value} for name, value in figures.items() if value is not None}
        if time and result.spread is not None:
            measures["latency"]["lower_value"] = time * max(0, 1 - result.spread)
            measures["latency"]["upper_value"] = time * (1 + result.spread)
        benchmarks[_bencher_name(result)] = measures
    return _json(benchmarks)


def spreadsheet(runs: Sequence[Run]) -> str:
    """CSV: a row for each result of each run."""
    rows = [_row(run, result) for run in runs for result in run.results]
    output = io.StringIO()
    writer = csv.DictWriter(output, dict.fromkeys(column for row in rows for column in row))
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def _row(run: Run, result: Result) -> dict[str, object]:
    change, found = result.change, result.estimate
    how = "estimated_" if found and result.seconds is None else ""
    row: dict[str, object] = {
        "time": run.time,
        "commit": run.commit,
        "branch": run.branch,
        "machine": describe(run.hardware),
        "mlx_version": run.versions.get("MLX"),
        **{name: getattr(result, name) for name in _RESULT_COLUMNS},
        **{f"{how}{name}_memory_bytes": size for name, size in memory_figures(result).items()},
        "change": change and change.estimate,
        "change_low": change and change.low,
        "change_high": change and change.high,
        **{f"work_{name}": known_figure(result.work, name) for name in _COUNTS},
        "work_compared": " ".join(result.work_compared),
        "work_unknown": result.work and describe_unknown(result.work),
        "work_machine": result.work and result.work.machine,
    }
    if found:
        row |= {f"estimated_{name}": getattr(found, name) for name in _ESTIMATE_COLUMNS}
        row["estimated_seconds_low"], row["estimated_seconds_high"] = found.seconds_range or (None, None)
        row |= {f"estimated_rate_{name}": rate for name, rate in found.rates.items()}
    row = {column: _inert(cell) for column, cell in row.items()}
    for name, text in result.parameters.items():
        # An axis of -1 stays a number.
        row[f"param_{name}"] = text if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text) else _inert(text)
    return row


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell


def _nanoseconds(result: Result) -> float | None:
    return None if result.seconds is None or result.rate_of else result.seconds * 1e9


def _bencher_name(result: Result) -> str:
    """A name is a series, so the figures of another device get their own."""
    name = ", ".join(filter(None, [result.id, counted_for(result)]))
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= BENCHER_MAX_NAME_BYTES:
        return name
    # The digest keeps apart long names that differ only at their ends.
    suffix = "~" + hashlib.sha256(encoded).hexdigest()[:12]
    return encoded[: BENCHER_MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _json(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
