"""pytest-mlx compare: two result files, judged as a run would be against its history."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from pytest_mlx import values
from pytest_mlx.analysis.baseline import Baseline, Past, find_baseline
from pytest_mlx.analysis.estimates import FEW_RUNS
from pytest_mlx.analysis.suite_noise import suite_spread
from pytest_mlx.analysis.verdicts import LARGE_CHANGE, Rules, judge, version_changes
from pytest_mlx.bench.history_judge import describe_memory
from pytest_mlx.machine.identity import machine_facts, machine_key
from pytest_mlx.options import DEFAULT_TOLERANCE
from pytest_mlx.report.findings import is_regression
from pytest_mlx.report.formatting import duration, one_line, percent, signed_percent
from pytest_mlx.results.history import History
from pytest_mlx.results.identity import same_workload
from pytest_mlx.results.records import Result, Run
from pytest_mlx.results.sources import load_run, load_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", type=Path, metavar="OLD", help="a result file, pytest-benchmark's JSON, or a history"
    )
    parser.add_argument("new", type=Path, metavar="NEW", help="a result file, or pytest-benchmark's JSON")
    parser.add_argument("--tolerance", metavar="PCT", help="the smallest slowdown that counts (default: 5)")
    parser.add_argument("--force", action="store_true", help="compare even if the machines differ")


def run(arguments: argparse.Namespace) -> int:
    try:
        tolerance = None if arguments.tolerance is None else values.parse_percent(arguments.tolerance)
    except ValueError as error:
        raise ValueError(f"--tolerance: {error}") from None
    old = load_runs([arguments.old], lambda message: print(f"warning: {message}", file=sys.stderr))
    new = load_run(arguments.new)
    for path, runs in ((arguments.old, old), (arguments.new, [new])):
        if not any(one.results for one in runs):
            raise ValueError(f"{path}: holds no results")
    alike = [one for one in old if machine_key(one.hardware) == machine_key(new.hardware)]
    alike = alike or [one for one in old if not _differences(one, new)]
    if not alike and not arguments.force:
        raise ValueError(
            f"the machines differ ({'; '.join(_differences(old[-1], new))}); --force compares anyway"
        )
    old = alike or old

    rules = Rules(DEFAULT_TOLERANCE if tolerance is None else tolerance, len(new.results), new.versions)
    # Someone who names a tolerance for two files means it.
    rules = replace(rules, large_change=LARGE_CHANGE if tolerance is None else 0)
    stored = [({result.id: result for result in one.results}, one) for one in reversed(old)]
    acceptances = (
        History(arguments.old, "", lambda message: None).acceptances if arguments.old.is_dir() else []
    )
    devices = {result.device for result in new.results if result.kind}
    spreads = {device: suite_spread(reversed(old), device) for device in devices}
    judged = []
    for result in new.results:
        pasts = [Past(by_id[result.id], one) for by_id, one in stored if result.id in by_id]
        pasts = [past for past in pasts if _comparable(past.result, result, arguments.force)]
        # A run that has honoured an acceptance starts anew, whether or not its file is at hand.
        pasts = [past for past in pasts if set(result.acceptances) <= set(past.result.acceptances)]
        covering = [one for one in acceptances if one.covers(result.id)]
        baseline = find_baseline(pasts, covering) if arguments.old.is_dir() else Baseline(tuple(pasts))
        # Between unlike machines the controls would hide the very difference that was asked for.
        plain = replace(
            result, change=None, reason=None, control_seconds=result.control_seconds if alike else {}
        )
        spread = spreads.get(result.device, 0.0)
        judged.append(judge(plain, baseline, replace(rules, suite_spread=spread)).result)

    _print(judged, old[-1], new)
    if tolerance is None and any(one.change and one.change.baseline_runs < FEW_RUNS for one in judged):
        print(f"With fewer than {FEW_RUNS} earlier runs, only a change over {percent(LARGE_CHANGE)} counts.")
    return int(any(map(is_regression, judged)))


def _differences(old: Run, new: Run) -> list[str]:
    """pytest-benchmark's files know little of a machine: only what both files know can differ."""
    before, after = machine_facts(old.hardware), machine_facts(new.hardware)
    return [
        f"{name}: {before[name]} against {value}"
        for name, value in after.items()
        if None not in (value, before[name]) and value != before[name]
    ]


def _comparable(old: Result, new: Result, force: bool) -> bool:
    if None in (old.device, new.device):  # from pytest-benchmark, which records no workload
        return True
    return same_workload(replace(old, device=new.device) if force else old, new)


def _print(judged: list[Result], old: Run, new: Run) -> None:
    for line in version_changes(old.versions, new.versions):
        print(one_line(line))
    earlier = {result.id for result in old.results}
    for result in sorted(judged, key=lambda one: one.verdict != "slower"):
        print(f"{result.verdict:<13}{one_line(result.id)}")
        details = [result.reason]
        if change := result.change:
            details[:0] = [
                f"{duration(change.baseline_seconds)} -> {duration(result.seconds)}, "
                f"{signed_percent(change.estimate)} "
                f"({signed_percent(change.low)} to {signed_percent(change.high)})"
            ]
        elif result.id in earlier:
            details.append("its device or workload changed, it was accepted, or no earlier run is good")
        if result.memory_verdict in ("smaller", "larger"):
            details.append(describe_memory(result))
        for detail in filter(None, details):
            print(f"{'':<13}{detail}")
    for result_id in sorted(earlier.difference(result.id for result in judged)):
        print(f"{'vanished':<13}{one_line(result_id)}")
