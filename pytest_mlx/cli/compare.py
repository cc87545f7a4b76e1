"""pytest-mlx compare: a result file, judged as a run would be against its history."""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from pytest_mlx import values
from pytest_mlx.judge.baseline import Baseline, find_baseline
from pytest_mlx.judge.history_verdict import judge
from pytest_mlx.judge.reasons import regressions
from pytest_mlx.cli.conversion import warn
from pytest_mlx.cli.folders import project_setup
from pytest_mlx.machine.identity import machine_facts, machine_key
from pytest_mlx.options import DEFAULT_TOLERANCE
from pytest_mlx.report import findings, line_text, verdict_text, work_text
from pytest_mlx.report.formatting import one_line, percent
from pytest_mlx.results.history import History, StoredRun, read_newest_first, read_stored
from pytest_mlx.results.listing import in_order, list_runs, read_acceptances
from pytest_mlx.results.records import Past, Result, Run, parse_time, same_workload
from pytest_mlx.results.sources import load_run

TWO_FILES_TOLERANCE = 0.2  # two files say nothing of how runs vary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", type=Path, metavar="OLD", help="a result file, pytest-benchmark's JSON, or a history"
    )
    parser.add_argument("new", type=Path, metavar="NEW", help="a result file, or pytest-benchmark's JSON")
    parser.add_argument(
        "--tolerance",
        metavar="PCT",
        help="the smallest slowdown that counts (default: mlx_tolerance; else 5, or 20 for two files)",
    )
    parser.add_argument("--force", action="store_true", help="compare even if the machines differ")


def run(arguments: argparse.Namespace) -> int:
    named = _named_tolerance(arguments.tolerance)
    new = load_run(arguments.new)
    if not new.results:
        raise ValueError(f"{arguments.new}: holds no results")
    of_folder = arguments.old.is_dir()
    history = _history(arguments.old, new, arguments.force)
    usual = named if named is not None else DEFAULT_TOLERANCE if of_folder else TWO_FILES_TOLERANCE

    verdicts = {}
    for result in new.results:
        tolerance = usual if result.tolerance is None else result.tolerance
        baseline = _baseline(history, result, of_folder, arguments.force)
        # A count has no noise, so two files need no wider tolerance for it.
        exact = DEFAULT_TOLERANCE if named is None and result.tolerance is None else tolerance
        verdicts[result.id] = judge(result, new, baseline, tolerance, exact)
    results = [verdict_text.with_verdict(result, verdicts[result.id], new) for result in new.results]

    latest = next(history.runs(), None)
    if latest is None:
        warn(f"{arguments.old} holds no run before {arguments.new}, and a run is never its own baseline")
    for path, one in ((arguments.new, new), *([(latest.path, latest.run)] if latest else [])):
        if not one.complete:
            warn(f"{path}: the run was cut off, so results are missing")
    timed = any(result.seconds is not None for result in results)
    # A run that only counts has neither rates nor the built-in suite.
    earlier = latest.results.items() if latest else ()
    expected = {key for key, raw in earlier if timed or not (raw.get("rate_of") or raw.get("kind"))}
    _print(results, new.complete, expected)
    if named is None and not of_folder:
        counted = any(one.work and one.work.baseline for one in verdicts.values())
        limit = f"{percent(usual)} counts" + f" ({DEFAULT_TOLERANCE:.0%} in counted work)" * counted
        print(f"Between two files, only a change over {limit}; --tolerance sets another limit.")
    return int(any(map(regressions, results)))


def _named_tolerance(flag: str | None) -> float | None:
    source, text = ("--tolerance", flag) if flag is not None else ("mlx_tolerance", _project_tolerance())
    try:
        return None if text is None else values.parse_percent(text)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _project_tolerance() -> str | None:
    value = project_setup()[2].get("mlx_tolerance")
    return None if value is None else str(value).strip() or None


def _history(old: Path, new: Run, force: bool) -> History:
    """Return OLD's runs from NEW's machine, or else from one that may be the same, or else by force."""
    entries = list_runs(old, warn) if old.is_dir() else []
    single = None if old.is_dir() else read_stored(old)
    warned: set[str] = set()

    def warn_once(message: str) -> None:
        if message not in warned:
            warned.add(message)
            warn(message)

    def stored() -> Iterator[StoredRun]:
        return (one for one in ([single] if single else read_newest_first(entries, warn_once)) if one.results)

    if (latest := next(stored(), None)) is None:
        raise ValueError(f"{old}: holds no results")
    for alike in (
        (one for one in stored() if machine_key(one.run.hardware) == machine_key(new.hardware)),
        (one for one in stored() if not _machine_differences(one.run, new)),
        (one for one in stored() if force),
    ):
        if first := next(alike, None):
            runs = _before(itertools.chain([first], alike), new, of_folder=single is None)
            return History(runs, read_acceptances(old, warn), warn_once)
    raise ValueError(
        f"the machines differ ({'; '.join(_machine_differences(latest.run, new))}); --force compares anyway"
    )


def _before(newest_first: Iterator[StoredRun], new: Run, of_folder: bool) -> Iterator[StoredRun]:
    """Leave out NEW itself. If the history holds it, leave out the runs that followed it too."""
    later: list[StoredRun] = []
    for one in newest_first:
        if _is_same_run(one, new):
            later, of_folder = [], False
        elif of_folder and new.time and in_order(one.run) > in_order(new):
            later.append(one)
        else:
            yield from (*later, one)
            later = []
    yield from later


def _is_same_run(stored: StoredRun, new: Run) -> bool:
    """Also true of a copy that was cut off."""
    shared = [(stored.results[one.id], one) for one in new.results if one.id in stored.results]
    # pytest-benchmark dates each file as it writes it.
    imported = any(None in (raw.get("device"), one.device) for raw, one in shared)
    apart = abs(parse_time(stored.run.time) - parse_time(new.time))
    return (
        bool(shared)
        and apart <= timedelta(minutes=30 * imported)
        and all(_same_time(raw.get("seconds"), one.seconds) for raw, one in shared)
    )


def _same_time(stored: object, seconds: float | None) -> bool:
    if isinstance(stored, int | float) and seconds is not None:
        return math.isclose(stored, seconds)
    return stored is None and seconds is None


def _machine_differences(old: Run, new: Run) -> list[str]:
    """pytest-benchmark's files know little of a machine: only what both files know can differ."""
    before, after = machine_facts(old.hardware), machine_facts(new.hardware)
    return [
        f"{name}: {before[name]} against {value}"
        for name, value in after.items()
        if None not in (value, before[name]) and value != before[name]
    ]


def _baseline(history: History, result: Result, of_folder: bool, force: bool) -> Baseline:
    stored = history.past(result.id, None if force else result.device, result.workload)
    pasts = (
        past
        for past in stored
        if None in (past.result.device, result.device) or same_workload(past.result.workload, result.workload)
        # A run that has honoured an acceptance starts anew, whether or not its file is at hand.
        if set(result.acceptances) <= set(past.result.acceptances)
    )
    if not of_folder:
        # An anchor comes from the history behind the file, which was not asked about.
        runs = tuple(Past(replace(past.result, anchor=None), past.run) for past in pasts)
        return Baseline(tuple(past for past in runs if past.result.seconds is not None), runs)
    return find_baseline(pasts, [one for one in history.acceptances if one.covers(result.id)])


def _print(results: list[Result], complete: bool, earlier_ids: set[str]) -> None:
    changes = [result.change for result in results if result.change]
    for line in dict.fromkeys(text for change in changes for text in (*change.versions, *change.conditions)):
        print(one_line(line))
    for result in sorted(results, key=lambda result: not regressions(result)):
        verdict = result.verdict or findings.untimed_verdict(result)
        print(f"{verdict:<12} {one_line(result.id)}")
        details = [result.reason, result.memory_reason, work_text.describe_verdict(result)]
        details += line_text.describe_causes(result.causes)
        if change := result.change:
            details.insert(
                0, f"{verdict_text.describe_times(change, result)}, {verdict_text.describe_interval(change)}"
            )
        elif verdict == "new" and not result.reason and result.id in earlier_ids:
            details.insert(
                0, "its device or workload changed, it was accepted, or no earlier run passed or timed it"
            )
        for detail in filter(None, details):
            print(f"{'':<13}{one_line(detail)}")
    for result_id in sorted(earlier_ids.difference(result.id for result in results)):
        print(f"{'vanished' if complete else 'not run':<13}{one_line(result_id)}")
    if sensitivity := verdict_text.describe_sensitivity(changes):
        print(sensitivity)
