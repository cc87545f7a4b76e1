"""The HTML report: one file, with its styles, scripts and data inside, that opens offline."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from pytest_mlx.judge.trends import Trend, build_trends
from pytest_mlx.judge.work import estimates, known_figure, weights_for
from pytest_mlx.machine import describe, short_name, virtual_macos
from pytest_mlx.report import formatting, profile_text, summary, wording, work_text
from pytest_mlx.report.page import figures
from pytest_mlx.report.step_text import describe_step
from pytest_mlx.report.sweeps import Sweep, split_sweeps
from pytest_mlx.results.history import in_order
from pytest_mlx.results.records import Past, Result, Run
from pytest_mlx.results.sources import by_machine, device_of

_SCRIPTS = ("charts.js", "trend.js", "roofline.js", "scaling.js", "drawing.js", "flame.js", "page.js")


def render_html(runs: Sequence[Run], warnings: Sequence[str] = ()) -> str:
    fleet = _machines(runs)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        machines=fleet,
        comparison=_comparison(fleet),
        warnings=warnings,
        data=list(map(_chart_data, fleet)),
        figures=figures,
        profile_text=profile_text,
        summary=summary,
        wording=wording,
        formatting=formatting,
        work_text=work_text,
        split_sweeps=split_sweeps,
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *map(_asset, _SCRIPTS)],
    )


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


class Machine:
    def __init__(self, label: str, runs: list[Run]) -> None:
        """`label` is short, and unlike any other on the page."""
        self.label, self.runs, self.latest = label, runs, runs[-1]
        self.description = describe(self.latest.hardware)
        self.trends = sorted(build_trends(runs), key=lambda trend: bool(trend.points[-1].result.kind))
        # Each benchmark's latest result. A run may have selected only a few.
        self._standing: dict[str, Past] = {}
        for run in runs:
            for result_id in run.vanished:
                self._standing.pop(result_id, None)
            self._standing.update((result.id, Past(result, run)) for result in run.results)
        self.current = replace(self.latest, results=tuple(one.result for one in self._standing.values()))
        self.names = _names([*(trend.points[-1].result for trend in self.trends), *self.current.results])

    def named(self, results: Sequence[Result]) -> list[str]:
        return [self.names[result.id] for result in results]

    def ages(self, results: Sequence[Result]) -> dict[str, list[str]]:
        """Return a column that dates the results of earlier runs, if there are any."""
        runs = [self._standing[result.id].run for result in results]
        cells = ["" if run is self.latest else _when(run) for run in runs]
        return {"Earlier run": cells} if any(cells) else {}


def _when(run: Run) -> str:
    return ", ".join(filter(None, (formatting.moment(run), run.commit and run.commit[:7]))) or "undated"


def _machines(runs: Sequence[Run]) -> list[Machine]:
    """Return them with the one that ran last first."""
    groups = sorted(by_machine(runs), key=lambda group: in_order(group[-1]), reverse=True)
    latest = [group[-1] for group in groups]
    labels = ["simulated " * run.hardware.simulated + short_name(run.hardware) for run in latest]
    details = [_details(run, number) for number, run in enumerate(latest, 1)]
    for detail in zip(*details, strict=True):
        # A detail is added only where it tells namesakes apart.
        pairs = list(zip(labels, detail, strict=True))
        kinds = Counter(label for label, _ in set(pairs))
        labels = [f"{label}, {text}" if text and kinds[label] > 1 else label for label, text in pairs]
    return list(map(Machine, labels, groups))


def _details(run: Run, number: int) -> list[object]:
    """Return what may tell a machine from another of its name."""
    hardware, macos = run.hardware, virtual_macos(run.hardware)
    return [
        (device_of(run) or "").upper(),
        hardware.gpu_cores and f"{hardware.gpu_cores} GPU cores",
        hardware.total_memory_gb and f"{hardware.total_memory_gb:.0f} GiB",
        macos and f"macOS {macos}",
        hardware.model,
        f"no. {number}",
    ]


def _comparison(fleet: list[Machine]) -> dict[str, dict[str, str]]:
    """Return each benchmark's name, and its latest figure under each machine's label."""
    rows: dict[str, dict[str, Result]] = {}
    for machine in fleet:
        for result in filter(summary.is_credible, machine.current.results):
            if result.kind != "sweep" and result.seconds:
                rows.setdefault(result.id, {})[machine.label] = result
    names = _names(result for row in rows.values() for result in row.values())
    return {names[key]: dict(zip(row, _in_one_unit(row.values()), strict=True)) for key, row in rows.items()}


def _in_one_unit(results: Collection[Result]) -> list[str]:
    """Return the first rate that all declare, or else the times."""
    rates = [{rate.unit: rate for rate in formatting.declared_rates(result)} for result in results]
    for unit in rates[0]:
        if all(unit in own for own in rates):
            return [f"{own[unit].number()} {unit}" for own in rates]
    times = [result.seconds or 0 for result in results]
    unit, scale = formatting.time_unit(min(times))
    return [f"{formatting.significant(seconds / scale)} {unit}" for seconds in times]


def _names(results: Iterable[Result]) -> dict[str, str]:
    """Name each by id, like "test_add[256, float32]". It keeps its file, or its id, only if it needs to."""
    forms = {}
    for result in results:
        whole = formatting.name_with_values(result)
        forms[result.id] = [whole.split("::", 1)[-1] if not result.kind else whole, whole]
    uses = Counter(form for own in forms.values() for form in set(own))
    return {
        result_id: next((form for form in own if uses[form] == 1), formatting.one_line(result_id))
        for result_id, own in forms.items()
    }


def _chart_data(machine: Machine) -> dict[str, Any]:
    run = machine.current
    results = list(filter(summary.is_credible, run.results))
    best = summary.best_bandwidth(run)
    peaks = (one.peak_bandwidth_gbs for one in results if one.kind == "bandwidth")
    measured = [one for one in results if one.bandwidth_gbs]
    sweep = [
        (one.array_bytes, one.bandwidth_gbs) for one in measured if one.kind == "sweep" and one.array_bytes
    ]
    positions = {id(one): position for position, one in enumerate(machine.runs)}
    return {
        "label": machine.label,
        "peak": next(filter(None, peaks), None),
        "best": best and _bar(best),
        "kernels": [_bar(one) for one in measured if one.kind in ("bandwidth", "quantized")],
        "sweep": [{"bytes": size, "size": formatting.size(size), "gbs": gbs} for size, gbs in sorted(sweep)],
        "roofline": _roofline(results, best, machine.names),
        "scalings": list(map(_scaling, split_sweeps(run.results)[1])),
        "runs": list(map(_stamp, machine.runs)),
        "trends": [_trend(trend, positions) for trend in machine.trends],
    }


def _bar(result: Result) -> dict[str, Any]:
    share = None if result.efficiency is None else formatting.percent(result.efficiency)
    return {"name": result.name or result.id, "gbs": result.bandwidth_gbs, "share": share}


def _roofline(results: list[Result], best: Result | None, names: dict[str, str]) -> dict[str, Any]:
    roofs, points = [], []
    for result in results:
        if result.kind == "matmul" and result.gflops:
            name = formatting.with_precision(result.name or result.id, result)
            roofs.append({"name": name, "gflops": result.gflops})
        # A benchmark on another device is not under these roofs.
        if result.kind not in (None, "operator") or (best and result.device != best.device):
            continue
        counted_bytes, counted_flops = estimates(result)
        moved, flops = result.bytes or counted_bytes, result.flops or counted_flops
        if moved and flops and result.seconds:
            point = {
                "name": names[result.id],
                "intensity": flops / moved,
                "gflops": result.gflops or flops / result.seconds / 1e9,
                "bound": formatting.binding_limit(result),
                "estimated": bool(counted_bytes or counted_flops),
            }
            points.append(point)
    return {"gbs": best and best.bandwidth_gbs, "roofs": roofs, "points": points}


def _scaling(sweep: Sweep) -> dict[str, Any] | None:
    """Return a sweep's lines with each of their figures: the time, and then the most telling rate first."""
    scaling, times = sweep.scaling(), [result.seconds for result in sweep.results if result.seconds]
    if not (scaling and times):
        return None
    figures: dict[str, dict[str, float]] = {}  # by the axis's unit, and then by id
    time_unit, scale = formatting.time_unit(min(times))
    timed = {one.id: one.seconds / scale for one in sweep.results if one.seconds and not one.rate_of}
    names = []
    if timed:
        names.append("time")
        figures[f"{time_unit.replace('u', 'µ')} per call"] = timed
    rates: dict[str, dict[str, formatting.Rate]] = {}
    for result in sweep.results:
        for rate in formatting.rates(result):
            rates.setdefault(rate.unit, {}).setdefault(result.id, rate)
    best = sweep.rate_unit()
    for unit in sorted(rates, key=lambda unit: unit != best):
        names.append(unit)
        is_estimated = any(rate.estimated for rate in rates[unit].values())
        figures[f"{unit} (estimated)" if is_estimated else unit] = {
            key: rate.value for key, rate in rates[unit].items()
        }
    parameter, found = scaling
    lines = []
    for name, points in found:
        x, labels, results = zip(*points, strict=True)
        values = [[figure.get(result.id) for result in results] for figure in figures.values()]
        lines.append({"name": name, "x": x, "labels": labels, "figures": values})
    return {"parameter": parameter, "names": names, "units": list(figures), "lines": lines}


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
        "flags": {index: _flag(result) for index, result in enumerate(results) if _flag(result)},
        "work": _work_series(trend.points),
        "levels": trend.levels,
        "steps": [[step.index, step.is_proven, describe_step(trend, step)] for step in trend.steps],
    }


def _flag(result: Result) -> str | None:
    if result.outcome != "passed" and result.verdict != "slower":
        return result.outcome
    return result.verdict if result.verdict in ("slower", "inconclusive") else None


def _work_series(points: Sequence[Past]) -> tuple[str, list[tuple[int, float | None]]]:
    """Return what is plotted, and where it changes to what. It seldom does, so the list is short."""
    latest = points[-1].result.work
    figures: list[float | None] = []
    name = "estimated cost"
    if latest and not latest.complete and known_figure(latest, "operations"):
        name = "operations"  # they are known even where their shapes are not
    for result, run in points:
        if name == "operations":
            figures.append(known_figure(result.work, name))
        elif result.work and result.work.complete:
            figures.append(weights_for(result.device, run.hardware).of_work(result.work))
        else:
            figures.append(None)
    return name, [(at, figure) for at, figure in enumerate(figures) if not at or figure != figures[at - 1]]
