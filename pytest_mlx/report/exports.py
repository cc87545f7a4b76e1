"""Results in the formats of other tools."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from pytest_mlx.judge.work import known_figure
from pytest_mlx.machine.description import describe
from pytest_mlx.report.formatting import memory_figures, per_second
from pytest_mlx.report.work_text import describe_unknown
from pytest_mlx.results.records import Result, Run

BENCHER_MAX_NAME_BYTES = 1024
_NANOSECONDS = 1e9
_COUNTS = ("operations", "flops", "bytes", "waits")
_RESULT_COLUMNS = (
    *("id", "test", "group", "rate_of", "device", "outcome", "verdict", "work_verdict", "memory_verdict"),
    *(
        "seconds",
        "spread",
        "bandwidth_gbs",
        "efficiency",
        "gflops",
        "tokens_per_second",
        "items_per_second",
        "unit",
    ),
    *(f"{figure}_memory_bytes" for figure in ("peak", "total", "input", "retained", "cache")),
)


def github_action_benchmark(run: Run, results: Iterable[Result], metric: str) -> str:
    """A file has one direction: "time" is customSmallerIsBetter, "rate" is customBiggerIsBetter."""
    entries = []
    for result in results:
        figures = _rates(result) if metric == "rate" else _time(result)
        if figures:
            unit, value = next(iter(figures.items()))
            spread = {} if result.spread is None else {"range": f"± {value * result.spread:.3g}"}
            entries.append(
                {"name": result.id, "unit": unit, "value": value, **spread, "extra": describe(run.hardware)}
            )
    if not entries and metric == "time":
        raise ValueError("no result has a time: export --format=bencher or csv for counts and memory")
    if not entries:
        raise ValueError(
            "no result has a rate: declare bytes, flops, tokens, items or rates, or export --metric=time"
        )
    return _json(entries)


def bencher(results: Iterable[Result]) -> str:
    benchmarks = {}
    for result in results:
        latency = {"value": time["ns"]} if (time := _time(result)) else {}
        if latency and result.spread is not None:
            latency["lower_value"] = latency["value"] * max(0, 1 - result.spread)
            latency["upper_value"] = latency["value"] * (1 + result.spread)
        others = {
            "bandwidth": result.bandwidth_gbs,
            "gflops": result.gflops,
            "tokens-per-second": result.tokens_per_second,
            "items-per-second": result.items_per_second,
            **{f"{name}-memory": size for name, size in memory_figures(result).items()},
            **{f"work-{name}": count for name, count in _counts(result).items()},
        }
        measures = {name: {"value": value} for name, value in others.items() if value is not None}
        benchmarks[_bencher_name(result.id)] = ({"latency": latency} if latency else {}) | measures
    return _json(benchmarks)


def spreadsheet(runs: Sequence[Run]) -> str:
    """CSV: a row for each result of each run."""
    output = io.StringIO()
    writer = csv.writer(output)
    parameters = dict.fromkeys(name for run in runs for result in run.results for name in result.parameters)
    writer.writerow(
        (
            *("time", "commit", "branch", "machine", "mlx_version"),
            *_RESULT_COLUMNS,
            *("change", "change_low", "change_high"),
            *(f"work_{name}" for name in (*_COUNTS, "compared", "unknown")),
            *(f"param_{name}" for name in parameters),
        )
    )
    for run in runs:
        origin = (run.time, run.commit, run.branch, describe(run.hardware), run.versions.get("MLX"))
        for result in run.results:
            figures = (getattr(result, name) for name in _RESULT_COLUMNS)
            change = (result.change and getattr(result.change, name) for name in ("estimate", "low", "high"))
            unknown = (" ".join(result.work_compared), result.work and describe_unknown(result.work))
            sweep = (_parameter(result, name) for name in parameters)
            writer.writerow(
                map(_inert, (*origin, *figures, *change, *_counts(result).values(), *unknown, *sweep))
            )
    return output.getvalue()


def _parameter(result: Result, name: str) -> str | Decimal:
    """As text, an axis of -1 would get an apostrophe."""
    text = result.parameters.get(name, "")
    return Decimal(text) if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text) else text


def _counts(result: Result) -> dict[str, int | None]:
    """Another tool cannot be told that a figure is unknown or varies, so it gets none then."""
    return {name: known_figure(result.work, name) for name in _COUNTS}


def _time(result: Result) -> dict[str, float]:
    return {} if result.seconds is None or result.rate_of else {"ns": result.seconds * _NANOSECONDS}


def _rates(result: Result) -> dict[str, float]:
    rates = {"tokens/s": result.tokens_per_second, "GB/s": result.bandwidth_gbs, "GFLOP/s": result.gflops}
    if result.items_per_second:
        return {per_second(result): result.items_per_second}
    # Not by what bounds the work, which may differ from run to run: a series must keep its unit.
    return {unit: rate for unit, rate in rates.items() if rate is not None}


def _bencher_name(name: str) -> str:
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= BENCHER_MAX_NAME_BYTES:
        return name
    # The digest keeps apart long names that differ only at their ends.
    suffix = "~" + hashlib.sha256(encoded).hexdigest()[:12]
    return encoded[: BENCHER_MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _inert(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula, quoted or not, unless an apostrophe leads."""
    is_formula = isinstance(cell, str) and (
        cell[:1] in ("\t", "\r") or cell.lstrip().startswith(tuple("=+-@"))
    )
    return f"'{cell}" if is_formula else cell


def _json(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
