"""pytest-mlx coverage: the tests that no runner of a CI matrix ran."""

import argparse
from pathlib import Path

from pytest_mlx.machine.description import describe
from pytest_mlx.report.formatting import one_line
from pytest_mlx.results.result_file import read_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="RESULT.json", help="Each runner's --mlx-json."
    )


def run(arguments: argparse.Namespace) -> int:
    # Every file must be readable: leaving a runner out would blame tests that it ran.
    runs = {path: read_run(path) for path in arguments.files}
    ran: set[str] = set()
    skipped: set[str] = set()
    for path, one in runs.items():
        log = one.requirements
        ran.update(log.ran)
        skipped.update(log.skipped)
        counts = f"{len(log.ran)} ran, {len(log.skipped)} skipped" + ("" if one.complete else ", cut off")
        print(one_line(f"{path}: {counts} on {describe(one.hardware)}"))

    total, uncovered = len(ran | skipped), sorted(skipped - ran)
    if not total:
        print("\nThese runs have no test with a hardware marker.")
    elif not uncovered:
        print(f"\nEvery test with a hardware marker ran on some runner ({total} in all).")
    else:
        print(f"\nSkipped by every runner ({len(uncovered)} of {total} with a hardware marker):")
        print("\n".join(f"  {one_line(nodeid)}" for nodeid in uncovered))
    return 1 if uncovered else 0
