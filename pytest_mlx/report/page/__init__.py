"""The HTML report: one file, with its styles, scripts and data inside, that opens offline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

import jinja2
from plotly.offline import get_plotlyjs

from pytest_mlx.counting.work import Work
from pytest_mlx.judge.trends import Trend, build_trends
from pytest_mlx.judge.work import estimates, weights_for
from pytest_mlx.machine import describe, short_name
from pytest_mlx.report import estimate_text, formatting, profile_text, summary, wording, work_text
from pytest_mlx.report.page import figures
from pytest_mlx.report.step_text import describe_step
from pytest_mlx.report.sweeps import Sweep, rate_figures, split_sweeps, time_figures
from pytest_mlx.results.history import in_order
from pytest_mlx.results.records import Past, Result, Run
from pytest_mlx.results.sources import by_machine, title_of

Json = dict[str, object]  # for the scripts
_SCRIPTS = ("charts.js", "trend.js", "roofline.js", "scaling.js", "drawing.js", "flame.js", "page.js")


def render_html(runs: Sequence[Run], warnings: Sequence[str] = ()) -> str:
    groups = sorted(by_machine(runs), key=lambda group: in_order(group[-1]), reverse=True)
    namesakes = Counter(short_name(group[-1].hardware) for group in groups)
    fleet = [Machine(group, namesakes) for group in groups]
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=formatting.duration, significant=formatting.significant)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        machines=fleet,
        comparison=_comparison(fleet),
        warnings=warnings,
        names=_names(runs),
        data=list(map(_chart_data, fleet)),
        figures=figures,
        estimate_text=estimate_text,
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
    def __init__(self, runs: list[Run], namesakes: Counter[str]) -> None:
        self.runs, self.latest, self.names = runs, runs[-1], _names(runs)
        hardware = self.latest.hardware
        self.label, self.description = short_name(hardware), describe(hardware)
        if namesakes[self.label] > 1 or hardware.simulated:
            self.label = title_of(self.latest)
        self.trends = sorted(build_trends(runs), key=lambda trend: bool(trend.points[-1].result.kind))
        # Each benchmark's latest result. A run may have selected only a few.
        self._standing: dict[str, Past] = {}
        for run in runs:
            for result_id in run.vanished:
                self._standing.pop(result_id, None)
            self._standing.update((result.id, Past(result, run)) for result in run.results)
        self.current = replace(self.latest, results=tuple(one.result for one in self._standing.values()))
        self.timed = [one for one in self.current.results if one.seconds and summary.is_credible(one)]

    def ages(self, results: Sequence[Result]) -> formatting.Columns:
        """Return a column that dates the results of earlier runs, if there are any."""
        runs = [self._standing[result.id].run for result in results]
        cells = ["" if run is self.latest else formatting.moment(run) or "undated" for run in runs]
        return {"Earlier run": cells} if any(cells) else {}


def _comparison(fleet: list[Machine]) -> dict[str, dict[Machine, str]]:
    """Return by id each machine's most telling rate of those that all declare, or else its time."""
    rows: dict[str, dict[Machine, Result]] = {}
    for machine in fleet:
        for result in machine.timed:
            if result.kind != "sweep":
                rows.setdefault(result.id, {})[machine] = result
    table = {}
    for result_id, row in rows.items():
        for column in (rate_figures(row.values()) | time_figures(row.values())).values():
            cells = [f"{one.number()} {one.unit}" for one in column if one and not one.estimated]
            if len(cells) == len(row):
                table[result_id] = dict(zip(row, cells, strict=True))
                break
    return table


def _names(runs: Sequence[Run]) -> dict[str, str]:
    """Name each by id, like "test_add[256, float32]". It keeps its file, or its id, only if it needs to."""
    whole = {result.id: formatting.name_with_values(result) for run in runs for result in run.results}
    names = {result_id: formatting.one_line(result_id) for result_id in whole}
    for form in (whole, {result_id: name.split("::", 1)[-1] for result_id, name in whole.items()}):
        uses = Counter(form.values())
        names |= {result_id: name for result_id, name in form.items() if uses[name] == 1}
    return names


def _chart_data(machine: Machine) -> Json:
    best = summary.best_bandwidth(machine.current)
    measured = [one for one in machine.timed if one.bandwidth_gbs]
    positions = {id(one): position for position, one in enumerate(machine.runs)}
    return {
        "label": machine.label,
        "peak": best and best.peak_bandwidth_gbs,
        "best": best and _bar(best),
        "kernels": [_bar(one) for one in measured if one.kind in ("bandwidth", "quantized")],
        "sweep": sorted(
            (one.array_bytes, formatting.size(one.array_bytes), one.bandwidth_gbs)
            for one in measured
            if one.kind == "sweep" and one.array_bytes
        ),
        "roofline": _roofline(machine, best),
        "scalings": list(map(_scaling, split_sweeps(machine.current.results)[1])),
        "runs": list(map(_stamp, machine.runs)),
        "trends": [_trend(trend, positions) for trend in machine.trends],
    }


def _bar(result: Result) -> Json:
    share = result.efficiency and formatting.percent(result.efficiency)
    return {"name": result.name or result.id, "gbs": result.bandwidth_gbs, "share": share}


def _roofline(machine: Machine, best: Result | None) -> Json:
    roofs, points = [], []
    for result in machine.timed:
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
                "name": machine.names[result.id],
                "intensity": flops / moved,
                "gflops": result.gflops or flops / result.seconds / 1e9,
                "bound": formatting.binding_limit(result),
                "estimated": bool(counted_bytes or counted_flops),
            }
            points.append(point)
    return {"roofs": roofs, "points": points}


def _scaling(sweep: Sweep) -> Json | None:
    """Return a sweep's lines, and the figures that can be plotted on them."""
    scaling, columns = sweep.scaling(), time_figures(sweep.results) | rate_figures(sweep.results)
    if not (scaling and columns):
        return None
    figures = [
        (
            name + " (estimated)" * any(one.estimated for one in column if one),
            [one and one.value for one in column],
        )
        for name, column in columns.items()
    ]
    parameter, lines = scaling
    return {"parameter": parameter, "lines": list(lines.items()), "figures": figures}


def _stamp(run: Run) -> Json:
    return {
        "time": formatting.moment(run),
        "commit": run.commit and run.commit[:10] + ("*" if run.dirty else ""),
        "mlx": run.versions.get("MLX"),
    }


def _trend(trend: Trend, positions: dict[int, int]) -> Json:
    """In columns, and to five digits: a long history has 100,000 points."""
    results = [point.result for point in trend.points]
    latest = results[-1]
    return {
        "id": trend.id,
        "rate": latest.rate_of and formatting.per_second(latest),
        "runs": [positions[id(point.run)] for point in trend.points],
        "seconds": [result.seconds and float(f"{result.seconds:.5g}") for result in results],
        "flags": {index: _flag(result) for index, result in enumerate(results) if _flag(result)},
        "costs": _costs(trend.points),
        "partial": latest.work and not latest.work.complete,
        "levels": trend.levels,
        "steps": [[step.index, step.is_proven, describe_step(trend, step)] for step in trend.steps],
    }


def _flag(result: Result) -> str | None:
    if result.outcome != "passed" and result.verdict != "slower":
        return result.outcome
    return result.verdict if result.verdict in ("slower", "inconclusive") else None


def _costs(points: Sequence[Past]) -> list[tuple[int, float | None]]:
    """Return where the cost changes to what. It seldom does, so the list is short."""
    latest = points[-1].result.work or Work()
    costs: list[tuple[int, float | None]] = []
    for index, (result, run) in enumerate(points):
        work, cost = result.work, None
        # Costs can be set side by side only over the same figures.
        if work and work.unknown == latest.unknown and work.knows("operations"):
            cost = weights_for(result.device, run.hardware).for_counts(work).of_work(work)
        if not costs or cost != costs[-1][1]:
            costs.append((index, cost))
    return costs
