"""The HTML report: one file, with its styles, scripts and data inside, that opens offline."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2
from plotly.offline import get_plotlyjs

from pytest_mlx.report import formatting, profile_text, summary, wording, work_text
from pytest_mlx.report.page import figures
from pytest_mlx.report.page.machines import chart_data, comparison, machines
from pytest_mlx.report.sweeps import split_sweeps
from pytest_mlx.results.records import Run

_SCRIPTS = ("charts.js", "trend.js", "roofline.js", "scaling.js", "drawing.js", "page.js")


def render_html(runs: Sequence[Run], warnings: Sequence[str] = ()) -> str:
    fleet = machines(runs)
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
        comparison=comparison(fleet),
        warnings=warnings,
        data=list(map(chart_data, fleet)),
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
