"""pytest-mlx history: each benchmark's trend on each machine, and where its steps began."""

import argparse
import itertools
import statistics
from pathlib import Path

from pytest_mlx.cli.project import default_history, warn
from pytest_mlx.judge.trends import Trend, build_trends
from pytest_mlx.machine.description import machine_label
from pytest_mlx.report.formatting import counted, one_line, rate, time_per_call
from pytest_mlx.report.step_text import describe_step
from pytest_mlx.report.work_text import describe_work
from pytest_mlx.results.sources import load_for_trends

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 30
_LEAST_RANGE = 1.25  # or noise alone would fill the height


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="history folders, result files or pytest-benchmark's JSON",
    )
    parser.add_argument("--history", type=Path, metavar="DIR", help="the history (default: the project's)")
    parser.add_argument("-k", metavar="TEXT", default="", help="only benchmarks whose id contains this")


def run(arguments: argparse.Namespace) -> int:
    paths = [*arguments.paths, *filter(None, [arguments.history])] or [default_history()]
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path}: does not exist; `pytest --mlx-bench --mlx-save` starts a history")
    runs = load_for_trends(paths, warn)
    wanted = arguments.k.strip().casefold()
    trends = [trend for trend in build_trends(runs) if wanted in trend.id.casefold()]
    if not trends:
        matching = f" whose id contains {arguments.k!r}" if wanted else ""
        raise ValueError(f"{', '.join(map(str, paths))}: holds no results{matching}")
    trends.sort(key=lambda trend: trend.machine)
    for _, group in itertools.groupby(trends, key=lambda trend: trend.machine):
        of_machine = list(group)
        print(one_line(machine_label(of_machine[0].hardware)))
        for trend in of_machine:
            _print_trend(trend)
    return 0


def _print_trend(trend: Trend) -> None:
    latest, count = trend.points[-1].result, len(trend.points)
    work = describe_work(latest.work) if latest.work and latest.seconds is None else None
    figures = ", ".join(filter(None, [time_per_call(latest), rate(latest), work, latest.verdict]))
    line = f"{_sparkline(trend)}  {counted(count, 'run')}; last {one_line(figures)}"
    print(f"  {one_line(trend.id)}" + (f" ({trend.device})" if trend.device else ""))
    print(f"    {line.lstrip()}")
    for step in trend.steps:
        print(f"    {describe_step(trend, step)}")


def _sparkline(trend: Trend) -> str:
    """Draw the times, or a rate's own figures. Empty if nothing was timed."""
    results = [point.result for point in trend.points]
    figures = [
        1 / result.seconds if result.rate_of else result.seconds for result in results if result.seconds
    ]
    if not figures:
        return ""
    width = min(_SPARK_WIDTH, len(figures))
    edges = [index * len(figures) // width for index in range(width + 1)]
    medians = [statistics.median(figures[start:stop]) for start, stop in itertools.pairwise(edges)]
    low = min(medians)
    span = max(max(medians), low * _LEAST_RANGE) - low
    return "".join(_BARS[round((one - low) / span * (len(_BARS) - 1))] for one in medians)
