"""The figures that charts.js draws, as plain data."""

from typing import Any

from pytest_mlx.analysis.trends import Trend
from pytest_mlx.analysis.work import estimates
from pytest_mlx.report import findings, formatting, verdict_text
from pytest_mlx.report.page.machines import Machine
from pytest_mlx.report.page.work import cost_bars, cost_steps
from pytest_mlx.results.records import Result, Run


def chart_data(machine: Machine) -> dict[str, Any]:
    run = machine.latest
    results = list(filter(findings.is_credible, run.results))
    best = findings.best_bandwidth(run)
    peaks = (one.peak_bandwidth_gbs for one in results if one.kind == "bandwidth")
    sweep = [one for one in results if one.kind == "sweep" and one.array_bytes and one.bandwidth_gbs]
    positions = {id(one): position for position, one in enumerate(machine.runs)}
    return {
        "label": machine.label,
        "peak": next(filter(None, peaks), None),
        "best": best and _bar(best),
        "kernels": [
            _bar(one) for one in results if one.kind in ("bandwidth", "quantized") and one.bandwidth_gbs
        ],
        "sweep": [
            {
                "bytes": one.array_bytes,
                "size": formatting.size(one.array_bytes or 0),
                "gbs": one.bandwidth_gbs,
            }
            for one in sorted(sweep, key=lambda one: one.array_bytes or 0)
        ],
        "roofline": _roofline(results, best),
        "costs": cost_bars(results, run),
        "runs": [_stamp(one) for one in machine.runs],
        "trends": [_trend(trend, positions) for trend in machine.trends],
    }


def _bar(result: Result) -> dict[str, Any]:
    share = None if result.efficiency is None else formatting.percent(result.efficiency)
    return {"name": result.name or result.id, "gbs": result.bandwidth_gbs, "share": share}


def _roofline(results: list[Result], best: Result | None) -> dict[str, Any]:
    """The roofs are measured in the same run; a benchmark on another device is not under them."""
    own = [
        one
        for one in results
        if one.kind in (None, "operator") and (best is None or one.device == best.device)
    ]
    return {
        "gbs": best and best.bandwidth_gbs,
        "roofs": [
            {"name": formatting.with_precision(one.name or one.id, one), "gflops": one.gflops}
            for one in results
            if one.kind == "matmul" and one.gflops
        ],
        "points": list(filter(None, map(_point, own))),
    }


def _point(result: Result) -> dict[str, Any] | None:
    counted_bytes, counted_flops = estimates(result)
    moved, flops = result.bytes or counted_bytes, result.flops or counted_flops
    if not (moved and flops):
        return None
    return {
        "id": result.id,
        "intensity": flops / moved,
        "gflops": result.gflops or flops / result.seconds / 1e9,
        "bound": formatting.binding_limit(result),
        "estimated": bool(counted_bytes or counted_flops),
    }


def _stamp(run: Run) -> dict[str, str | None]:
    return {
        "time": findings.moment(run),
        "commit": run.commit and run.commit[:10],
        "mlx": run.versions.get("MLX"),
    }


def _trend(trend: Trend, positions: dict[int, int]) -> dict[str, Any]:
    """In columns, and to five digits: a long history has 100,000 points."""
    results = [point.result for point in trend.points]
    return {
        "id": trend.id,
        "device": trend.device,
        "runs": [positions[id(point.run)] for point in trend.points],
        "seconds": [float(f"{result.seconds:.5g}") for result in results],
        "flags": {
            index: result.verdict if result.verdict in ("slower", "inconclusive") else result.outcome
            for index, result in enumerate(results)
            if result.verdict in ("slower", "inconclusive") or result.outcome != "passed"
        },
        "costs": cost_steps(trend.points),
        "levels": [
            [one.start, one.stop, one.seconds, one.noise, _cause(trend, one.start)] for one in trend.levels
        ],
    }


def _cause(trend: Trend, start: int) -> str | None:
    return verdict_text.describe_step(*trend.points[start - 1 : start + 1]) if start else None
