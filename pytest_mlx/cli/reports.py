"""The commands that show saved runs: history, report, export and coverage."""

import sys
from argparse import Namespace
from pathlib import Path

from pytest_mlx.cli import ACTION_FORMAT, DEFAULT_HTML, default_history, warn
from pytest_mlx.files import check_writable_file, write_atomically
from pytest_mlx.judge.trends import Trend, build_trends
from pytest_mlx.machine import describe
from pytest_mlx.report import exports
from pytest_mlx.report.estimate_text import describe_estimate
from pytest_mlx.report.formatting import counted, moment, one_line, rate, time_per_call
from pytest_mlx.report.markdown import render_markdown
from pytest_mlx.report.step_text import describe_step
from pytest_mlx.report.summary import is_credible
from pytest_mlx.report.work_text import describe_work
from pytest_mlx.results.records import Run
from pytest_mlx.results.result_file import read_run
from pytest_mlx.results.sources import by_machine, counted_for, load_runs, title_of

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 30
_LEAST_RANGE = 1.25  # or noise alone would fill the height
_HOW_TO_SAVE = "`pytest --mlx-bench --mlx-save` starts a history"


def history(arguments: Namespace) -> int:
    """Print each benchmark's trend on each machine, and where its steps began."""
    if arguments.history:
        arguments.sources.append(arguments.history)
    wanted, is_found = arguments.k.strip().casefold(), False
    for runs in by_machine(_read(arguments.sources)[0]):
        if trends := [trend for trend in build_trends(runs) if wanted in trend.id.casefold()]:
            is_found = True
            print(one_line(title_of(runs[-1])))
            for trend in trends:
                _print_trend(trend)
    if not is_found:
        matching = f" whose id contains {arguments.k!r}" if wanted else ""
        raise ValueError(f"these runs hold no results{matching}")
    return 0


def _print_trend(trend: Trend) -> None:
    latest, count = trend.points[-1].result, len(trend.points)
    work = describe_work(latest.work) if latest.work and latest.seconds is None else None
    figures = [time_per_call(latest), rate(latest), describe_estimate(latest), work, latest.verdict]
    print(
        f"  {one_line(trend.id)}"
        + (f" ({latest.device})" if latest.device and not counted_for(latest) else "")
    )
    print(
        f"    {_sparkline(trend)}{counted(count, 'run')}; last {one_line(', '.join(filter(None, figures)))}"
    )
    for step in trend.steps:
        print(f"    {describe_step(trend, step)}")


def _sparkline(trend: Trend) -> str:
    """Draw the latest times, or a rate's own figures. Empty if nothing was timed."""
    latest = trend.points[-_SPARK_WIDTH:]
    figures = [1 / one.seconds if one.rate_of else one.seconds for one, _ in latest if one.seconds]
    if not figures:
        return ""
    low = min(figures)
    span = max(*figures, low * _LEAST_RANGE) - low
    return "".join(_BARS[round((one - low) / span * (len(_BARS) - 1))] for one in figures) + "  "


def report(arguments: Namespace) -> int:
    html, markdown = arguments.html, arguments.markdown
    if not (html or markdown):
        html = Path(DEFAULT_HTML)
    runs, warnings = _read(arguments.sources, html, markdown)
    if markdown:
        write_atomically(markdown, render_markdown([group[-1] for group in by_machine(runs)]))
    if html:
        from pytest_mlx.report.page import render_html  # plotly is slow to import

        write_atomically(html, render_html(runs, warnings))
        print(f"Wrote {html}", file=sys.stderr)
    return 0


def export(arguments: Namespace) -> int:
    form = arguments.format
    if arguments.metric and form != ACTION_FORMAT:
        raise ValueError(f"--metric is for --format={ACTION_FORMAT}; the others hold every metric")
    # A tracker takes one run. The few before it show whether the history mixes devices.
    found, _ = _read(arguments.sources, arguments.output, latest=None if form == "csv" else 10)
    groups = by_machine(run for run in found if run.results)
    runs = [run for group in groups for run in (group if form == "csv" else group[-1:])]
    if not runs:
        raise ValueError("these runs timed nothing: make them with --mlx-bench")
    for run in runs:
        if not run.complete:
            warn(f"the run of {moment(run) or 'unknown date'} was cut off, so results are missing")
    text = exports.spreadsheet(runs) if form == "csv" else _for_tracker(runs, form, arguments.metric)
    if arguments.output:
        write_atomically(arguments.output, text)
    else:
        sys.stdout.write(text)
    return 0


def _for_tracker(latest: list[Run], tracker: str, metric: str | None) -> str:
    if len(latest) > 1:
        names = "; ".join(map(title_of, latest))
        raise ValueError(f"{tracker} takes one machine at a time, and these are {len(latest)}: {names}")
    results = []
    for result in latest[0].results:
        if is_credible(result):
            results.append(result)
        else:
            warn(f"{result.id} is left out: its test failed, so its figure cannot be trusted")
    if not results:
        raise ValueError("no result is left to export")
    if tracker == ACTION_FORMAT:
        return exports.github_action_benchmark(latest[0], results, metric or "time")
    return exports.bencher(results)


def coverage(arguments: Namespace) -> int:
    """Name the tests that no runner of a CI matrix ran."""
    ran: set[str] = set()
    skipped: set[str] = set()
    for path in arguments.files:
        run = read_run(path)  # it raises for a bad one: leaving a runner out would blame tests that it ran
        log = run.requirements
        ran.update(log.ran)
        skipped.update(log.skipped)
        counts = f"{len(log.ran)} ran, {len(log.skipped)} skipped" + ("" if run.complete else ", cut off")
        print(one_line(f"{path}: {counts} on {describe(run.hardware)}"))

    total, uncovered = len(ran | skipped), sorted(skipped - ran)
    if not total:
        print("\nThese runs have no test with a hardware marker.")
    elif not uncovered:
        print(f"\nEvery test with a hardware marker ran on some runner ({total} in all).")
    else:
        print(f"\nSkipped by every runner ({len(uncovered)} of {total} with a hardware marker):")
        print("\n".join(f"  {one_line(nodeid)}" for nodeid in uncovered))
    return 1 if uncovered else 0


def _read(
    sources: list[Path], *outputs: Path | None, latest: int | None = None
) -> tuple[list[Run], list[str]]:
    """Return the runs, and the warnings about files that were left out. Check the outputs first."""
    sources = sources or [default_history()]
    for source in sources:
        if not source.exists():
            raise ValueError(f"{source}: does not exist; {_HOW_TO_SAVE}")
    for output in filter(None, outputs):
        real = output.resolve()
        places = [real, *real.parents] if output.suffix.lower() == ".json" else [real]
        if real.is_file() and any(source.resolve() in places for source in sources):
            raise ValueError(f"{output}: is one of the sources, and would be overwritten")
        try:
            check_writable_file(output)
        except OSError as error:
            raise ValueError(f"{output}: cannot be written ({error.strerror})") from None
    warnings: list[str] = []
    runs = load_runs(sources, warnings.append, latest)
    for warning in warnings:
        warn(warning)
    if not runs:
        raise ValueError(f"no runs in {', '.join(map(str, sources))}; {_HOW_TO_SAVE}")
    return runs, warnings
