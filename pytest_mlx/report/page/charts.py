"""The figures that charts.js draws, as plain data."""

from typing import Any

from pytest_mlx.judge.trends import Trend
from pytest_mlx.judge.work import estimates
from pytest_mlx.report import formatting, summary
from pytest_mlx.report.page.machines import Machine
from pytest_mlx.report.page.work import work_series
from pytest_mlx.report.step_text import describe_step
from pytest_mlx.report.sweeps import Sweep, rate_in, split_sweeps
from pytest_mlx.results.records import Result, Run


def chart_data(machine: Machine) -> dict[str, Any]:
    run = machine.current
    results = list(filter(summary.is_credible, run.results))
    best = summary.best_bandwidth(run)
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
        "roofline": _roofline(results, best, machine.names),
        "scalings": list(map(_scaling, split_sweeps(run.results)[1])),
        "runs": [_stamp(one) for one in machine.runs],
        "trends": [_trend(trend, positions) for trend in machine.trends],
    }


def _bar(result: Result) -> dict[str, Any]:
    share = None if result.efficiency is None else formatting.percent(result.efficiency)
    return {"name": result.name or result.id, "gbs": result.bandwidth_gbs, "share": share}


def _roofline(results: list[Result], best: Result | None, names: dict[str, str]) -> dict[str, Any]:
    """A benchmark on another device is not under these roofs."""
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
        "points": [point for result in own if (point := _point(result, names[result.id]))],
    }


def _point(result: Result, name: str) -> dict[str, Any] | None:
    counted_bytes, counted_flops = estimates(result)
    moved, flops = result.bytes or counted_bytes, result.flops or counted_flops
    if not (moved and flops and result.seconds):
        return None
    return {
        "name": name,
        "intensity": flops / moved,
        "gflops": result.gflops or flops / result.seconds / 1e9,
        "bound": formatting.binding_limit(result),
        "estimated": bool(counted_bytes or counted_flops),
    }


def plotted(sweep: Sweep) -> list[str]:
    """Return what a sweep can plot: "time", and the unit of each rate, the most telling first."""
    units = dict.fromkeys(rate.unit for result in sweep.results for rate in formatting.rates(result))
    timed = ["time"] if any(map(formatting.time_per_call, sweep.results)) else []
    best = sweep.rate_unit()
    return timed + sorted(units, key=lambda unit: unit != best) if sweep.scaling() else []


def _scaling(sweep: Sweep) -> dict[str, Any] | None:
    figures, scaling = plotted(sweep), sweep.scaling()
    if not figures or scaling is None:
        return None
    time_unit, scale = formatting.time_unit(min(result.seconds for result in sweep.results if result.seconds))

    def value(figure: str, result: Result) -> float | None:
        if figure == "time":
            return result.seconds / scale if result.seconds and not result.rate_of else None
        return rate.value if (rate := rate_in(figure, result)) else None

    def unit(figure: str) -> str:
        if figure == "time":
            return f"{time_unit.replace('u', 'µ')} per call"
        estimated = any(rate.estimated for result in sweep.results if (rate := rate_in(figure, result)))
        return f"{figure} (estimated)" if estimated else figure

    lines = []
    for line in scaling.lines:
        x, labels, results = zip(*line.points, strict=True)
        values = [[value(figure, result) for result in results] for figure in figures]
        lines.append({"name": line.name, "x": x, "labels": labels, "figures": values})
    return {"parameter": scaling.parameter, "units": list(map(unit, figures)), "lines": lines}


def _stamp(run: Run) -> dict[str, str | None]:
    return {
        "time": formatting.moment(run),
        "commit": run.commit and run.commit[:10] + ("*" if run.dirty else ""),
        "mlx": run.versions.get("MLX"),
    }


def _trend(trend: Trend, positions: dict[int, int]) -> dict[str, Any]:
    """In columns, and to five digits: a long history has 100,000 points."""
    results = [point.result for point in trend.points]
    return {
        "id": trend.id,
        "rate": formatting.per_second(results[-1]) if results[-1].rate_of else None,
        "runs": [positions[id(point.run)] for point in trend.points],
        "seconds": [result.seconds and float(f"{result.seconds:.5g}") for result in results],
        "flags": {index: flag for index, result in enumerate(results) if (flag := _flag(result))},
        "work": work_series(trend.points),
        "levels": [[level.start, level.stop, level.seconds, level.noise] for level in trend.levels],
        "steps": [[step.index, step.is_proven, describe_step(trend, step)] for step in trend.steps],
    }


def _flag(result: Result) -> str | None:
    if result.outcome != "passed" and result.verdict != "slower":
        return result.outcome
    return result.verdict if result.verdict in ("slower", "inconclusive") else None
