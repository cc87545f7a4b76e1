"""The commands that judge saved runs, and accept what they show: compare and accept."""

import difflib
import functools
import itertools
import math
import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from pytest_mlx.cli import Project, default_history, warn
from pytest_mlx.judge.baseline import Saved
from pytest_mlx.machine import machine_facts, machine_key
from pytest_mlx.options import DEFAULT_TOLERANCE, SUITE_ID, read_setting
from pytest_mlx.report import summary, wording
from pytest_mlx.report.formatting import one_line, percent
from pytest_mlx.results.history import History, in_order, list_runs, read_acceptances, read_newest_first
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import EVERYTHING, Past, Result, Run, parse_time, selects
from pytest_mlx.results.result_file import StoredRun, read_run, read_stored, write_acceptance
from pytest_mlx.results.sources import load_runs

TWO_FILES_TOLERANCE = 0.2  # two files say nothing of how runs vary
_CUT_OFF = "the run was cut off, so results are missing"


def compare(arguments: Namespace) -> int:
    """Judge a result file as a run would be judged against its history."""
    named = Project().given("tolerance", arguments.tolerance, "--tolerance")
    tolerance, new = read_setting("tolerance", named), replace(read_run(arguments.new), tolerance=None)
    if not new.results:
        raise ValueError(f"{arguments.new}: holds no results")
    of_folder = arguments.old.is_dir()
    history = _history(arguments.old, new, arguments.force)
    is_widened = named is None and not of_folder
    if is_widened:
        tolerance = TWO_FILES_TOLERANCE

    results = [result for result in new.results if result.raised]
    for result in new.results:
        if not (result.rate_of or result.raised):
            now = Measurement.stored(
                Past(result, new), tolerance, [one for one in new.results if one.rate_of == result.id]
            )
            past = functools.partial(_past, history, result, of_folder, arguments.force)
            saved = Saved(past, history.acceptances, now, new, tolerance)
            # A count has no noise, so two files need no wider tolerance for it.
            exact = DEFAULT_TOLERANCE if is_widened and result.tolerance is None else None
            results += map(wording.worded, saved.results(now, work_tolerance=exact))

    latest = next(history.runs(), None)
    if latest is None:
        warn(f"{arguments.old} holds no run before {arguments.new}, and a run is never its own baseline")
    elif not latest.run.complete:
        warn(f"{latest.path}: {_CUT_OFF}")
    if not new.complete:
        warn(f"{arguments.new}: {_CUT_OFF}")
    timed = any(result.seconds is not None for result in results)
    # A run that only counts has neither rates nor the built-in suite.
    earlier = latest.results.items() if latest else ()
    expected = {key for key, raw in earlier if timed or not (raw.get("rate_of") or raw.get("kind"))}
    _print(replace(new, results=tuple(results), findings=(), judging=None), expected)
    if is_widened:
        print(
            f"Between two files, only a change over {percent(tolerance)} counts ({DEFAULT_TOLERANCE:.0%} in "
            "counted work); --tolerance sets another limit."
        )
    return int(any(result.is_regression or result.raised for result in results))


def _history(old: Path, new: Run, force: bool) -> History:
    """Return OLD's runs from NEW's machine, or else from one that may be the same, or else by force."""
    warn_once = functools.cache(warn)
    entries = list_runs(old, warn) if old.is_dir() else []
    single = [] if old.is_dir() else [read_stored(old)]

    def stored() -> Iterator[StoredRun]:
        return (one for one in single or read_newest_first(entries, warn_once) if one.results)

    latest = next(stored(), None)
    if latest is None:
        raise ValueError(f"{old}: holds no results")
    for runs in (
        (one for one in stored() if machine_key(one.run.hardware) == machine_key(new.hardware)),
        (one for one in stored() if not _machine_differences(one.run, new)),
        (one for one in stored() if force),
    ):
        first = next(runs, None)
        if first:
            earlier = _before(itertools.chain([first], runs), new, old.is_dir())
            return History(earlier, read_acceptances(old, warn), warn_once)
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
    shared = [
        (stored.results[one.id], one) for one in new.results if one.id in stored.results and not one.raised
    ]
    # pytest-benchmark dates each file as it writes it.
    imported = any(None in (raw.get("device"), one.device) for raw, one in shared)
    apart = abs(parse_time(stored.run.time) - parse_time(new.time))
    if not shared or apart > timedelta(minutes=30 * imported):
        return False
    times = ((raw.get("seconds") or 0, one.seconds or 0) for raw, one in shared)
    return all(isinstance(old, int | float) and math.isclose(old, now) for old, now in times)


def _machine_differences(old: Run, new: Run) -> list[str]:
    """pytest-benchmark's files know little of a machine: only what both files know can differ."""
    before, after = machine_facts(old.hardware), machine_facts(new.hardware)
    return [
        f"{name}: {before[name]} against {value}"
        for name, value in after.items()
        if None not in (value, before[name]) and value != before[name]
    ]


def _past(history: History, now: Result, of_folder: bool, force: bool, result_id: str) -> Iterator[Past]:
    for result, run in history.past(result_id):
        if force and result.device:
            result = replace(result, device=now.device)
        if not of_folder:
            # The file was named as the baseline, whatever it showed against the history behind it.
            result = replace(result, outcome="passed", findings=(), verdict=None, anchor=None)
        # A run that has honoured an acceptance starts anew, whether or not its file is at hand.
        if set(now.acceptances) <= set(result.acceptances):
            yield Past(result, run)


def _print(run: Run, earlier_ids: set[str]) -> None:
    for result in sorted(run.results, key=summary.rank):
        print(f"{wording.verdicts(result)[0]:<12} {one_line(result.id)}")
        lines = wording.explain(one for one in result.findings if one.metric not in wording.DIFFERENCES)
        if result.change and result.verdict not in ("slower", "faster"):
            lines += wording.describe(result.findings[0]).splitlines()
        elif not lines and result.id in earlier_ids and wording.verdicts(result) == ["new"]:
            lines = ["it was accepted, or no earlier run passed or timed it"]
        for line in wording.plain(lines):
            print(f"{'':<13}{line}")
    for result_id in sorted(earlier_ids.difference(result.id for result in run.results)):
        print(f"{'vanished' if run.complete else 'not run':<12} {one_line(result_id)}")
    print(*map(one_line, summary.summarize(run).notes), sep="\n")


def accept(arguments: Namespace) -> int:
    history, reason = arguments.history or default_history(), arguments.reason.strip()
    if not reason:
        raise ValueError("--reason needs a few words on why the change is intended")
    ids = [_from_rootdir(one.strip()) for one in arguments.ids if one.strip()]
    if ids and history.is_dir():
        runs = load_runs([history], lambda message: None, latest=20)
        known = {result.id for run in runs for result in run.results}
        for given in ids:
            # Only a warning: the benchmark may have run on other machines alone.
            if known and not any(selects(given, one) for one in known):
                near = difflib.get_close_matches(given, known)
                warn(f"{history} has no benchmark {given}" + (f"; did you mean {near[0]}?" if near else ""))
    if arguments.source:
        regressed = [result.id for result in read_run(arguments.source).results if result.is_regression]
        if not regressed:
            raise ValueError(f"{arguments.source}: holds no regression to accept")
        ids += regressed
    if not ids:
        raise ValueError("name the benchmarks to accept, or give a result file with --from=RESULT.json")
    distinct = tuple(dict.fromkeys(ids))
    print(f"Wrote {write_acceptance(history, distinct, reason)}")
    print("Commit it with the change. Each machine starts a new baseline for:")
    for one in distinct:
        print("  every benchmark" if one == EVERYTHING else f"  {one_line(one)}")
    return 0


def _from_rootdir(test_id: str) -> str:
    """pytest prints ids from the current folder, and stores them from its rootdir."""
    file, separator, rest = test_id.partition("::")
    if Path(file).name == SUITE_ID:
        file = SUITE_ID
    elif os.path.exists(file):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        rootdir = Project().rootdir
        if rootdir.resolve().is_relative_to(Path(file).resolve()):
            file = EVERYTHING
        else:
            file = os.path.relpath(file, rootdir)
    return file + separator + rest
