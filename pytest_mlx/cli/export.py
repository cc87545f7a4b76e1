"""pytest-mlx export: results for github-action-benchmark, Bencher or a spreadsheet."""

import argparse
import sys
from functools import partial

from pytest_mlx.cli.project import add_sources, check_output, default_history, read_sources, typed_path, warn
from pytest_mlx.files import write_atomically
from pytest_mlx.machine.description import describe
from pytest_mlx.report import exports
from pytest_mlx.report.formatting import moment, one_line
from pytest_mlx.report.summary import is_credible
from pytest_mlx.results.records import Run
from pytest_mlx.results.sources import by_machine, device_of, load_runs

_ACTION = "github-action-benchmark"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument(
        "--format",
        required=True,
        type=str.lower,
        choices=(_ACTION, "bencher", "csv"),
        help="CSV has every run; the others have the latest.",
    )
    parser.add_argument(
        "--metric",
        type=str.lower,
        choices=("time", "rate"),
        help=f"For {_ACTION}: time (customSmallerIsBetter, the default) or rate (customBiggerIsBetter).",
    )
    parser.add_argument(
        "--output", type=typed_path, metavar="FILE", help="Write here, not to standard output."
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.metric and arguments.format != _ACTION:
        raise ValueError(f"--metric is for --format={_ACTION}; the others hold every metric")
    sources = arguments.sources or [default_history()]
    if arguments.output:
        check_output(arguments.output, sources)
    # A tracker takes one run. The few before it show whether the history mixes devices.
    load = partial(load_runs, latest=None if arguments.format == "csv" else 10)
    machines = [group for group in by_machine(read_sources(sources, load)[0]) if group[-1].results]
    if not machines:
        raise ValueError("these runs timed nothing: make them with --mlx-bench")
    runs = [one for group in machines for one in (group if arguments.format == "csv" else group[-1:])]
    for one in runs:
        if not one.complete:
            warn(f"the run of {moment(one) or 'unknown date'} was cut off, so results are missing")
    if arguments.format == "csv":
        text = exports.spreadsheet(runs)
    else:
        text = _for_tracker(runs, arguments.format, arguments.metric or "time")
    if arguments.output:
        write_atomically(arguments.output, text)
    else:
        sys.stdout.write(text)
    return 0


def _for_tracker(latest: list[Run], tracker: str, metric: str) -> str:
    if len(latest) > 1:
        names = "; ".join(f"{describe(one.hardware)} ({device_of(one)})" for one in latest)
        raise ValueError(f"{tracker} takes one machine at a time, and these are {len(latest)}: {names}")
    results = []
    for result in latest[0].results:
        if is_credible(result):
            results.append(result)
        else:
            warn(f"{one_line(result.id)} is left out: its test failed, so its figure cannot be trusted")
    if not results:
        raise ValueError("no result is left to export")
    if tracker == _ACTION:
        return exports.github_action_benchmark(latest[0], results, metric)
    return exports.bencher(results)
