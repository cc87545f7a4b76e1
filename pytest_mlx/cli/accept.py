"""pytest-mlx accept: make an intended change the new baseline."""

import argparse
import difflib
from pathlib import Path

from pytest_mlx.cli.project import default_history, from_rootdir, warn
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.records import EVERYTHING, selects
from pytest_mlx.results.result_file import read_run, write_acceptance
from pytest_mlx.results.sources import load_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ids", nargs="*", metavar="ID", help="a benchmark's id, or its function, class or file"
    )
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="RESULT.json", help="the regressions in this file"
    )
    parser.add_argument("--reason", required=True, help="why the change is intended")
    parser.add_argument("--history", type=Path, metavar="DIR", help="the history (default: the project's)")


def run(arguments: argparse.Namespace) -> int:
    history, reason = arguments.history or default_history(), arguments.reason.strip()
    if not reason:
        raise ValueError("--reason needs a few words on why the change is intended")
    ids = [from_rootdir(one.strip()) for one in arguments.ids if one.strip()]
    if ids and history.is_dir():
        _warn_of_unknown(ids, history)
    if arguments.source:
        results = read_run(arguments.source).results
        regressed = [result.id for result in results if result.is_regression]
        if not regressed:
            raise ValueError(f"{arguments.source}: holds no regression to accept")
        ids += regressed
    if not ids:
        raise ValueError("name the benchmarks to accept, or give a result file with --from=RESULT.json")
    path = write_acceptance(history, tuple(dict.fromkeys(ids)), reason)
    print(f"Wrote {path}\nCommit it with the change. Each machine starts a new baseline for:")
    for one in dict.fromkeys(ids):
        print("  every benchmark" if one == EVERYTHING else f"  {one_line(one)}")
    return 0


def _warn_of_unknown(ids: list[str], history: Path) -> None:
    """Only a warning: the benchmark may have run on other machines alone."""
    known = {
        result.id for one in load_runs([history], lambda message: None, latest=20) for result in one.results
    }
    for given in ids:
        if known and not any(selects(given, one) for one in known):
            near = "".join(f"; did you mean {one}?" for one in difflib.get_close_matches(given, known, n=1))
            warn(f"{history} has no benchmark {given}{near}")
