"""How often the gate cries wolf, and how often it catches 10% more work.

Every run is a new process. Five saved runs are the history, and are made anew for each block of trials, so
that one lucky history cannot decide the figures. pytest-benchmark's gate runs on the same workloads.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from runs import bench, run_pytest

OURS = ("--mlx-suite=off", "-k", "test_ours")
SUITE = ("--mlx-suite=only",)
THEIRS = ("-k", "test_theirs")
SAVED_RUNS = 5


def come_and_go() -> None:
    """Burns a core and streams memory, for up to three seconds at a time."""
    source, copy = bytearray(64 << 20), bytearray(64 << 20)
    while True:
        until = time.monotonic() + random.uniform(0.3, 3)
        while time.monotonic() < until:
            copy[:] = source
            sum(range(200_000))
        time.sleep(random.uniform(0.3, 3))


@contextlib.contextmanager
def neighbour(present: bool) -> Iterator[None]:
    process = multiprocessing.Process(target=come_and_go, daemon=True)
    if present:
        process.start()
    try:
        yield
    finally:
        if present:
            process.terminate()


def their_failures(folder: Path, steps: str) -> int:
    done = run_pytest(
        folder, *THEIRS, "--benchmark-compare", "--benchmark-compare-fail=median:5%", STEPS=steps
    )
    return done.stderr.count("has failed PercentageRegressionCheck")


def trial(folder: Path, scenario: str, with_peer: bool) -> dict:
    steps = "11" if scenario == "slower" else "10"
    with neighbour(scenario == "neighbour"):
        results = bench(folder, *(SUITE if scenario == "suite" else OURS), STEPS=steps)
        theirs = their_failures(folder, steps) if with_peer and scenario != "suite" else None
    verdicts = {one["id"].partition("::")[2]: one["verdict"] for one in results}
    failed = [one["failure"] for one in results if one["outcome"] != "passed"]
    return {"scenario": scenario, "verdicts": verdicts, "failed": failed, "theirs": theirs}


def block(scenarios: list[str], trials: int, with_peer: bool) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("gate_workloads.py"), folder / "test_workloads.py")
        for selection in {SUITE if scenario == "suite" else OURS for scenario in scenarios}:
            for _ in range(SAVED_RUNS):
                bench(folder, *selection, "--mlx-save")
        if with_peer:
            run_pytest(folder, *THEIRS, "--benchmark-autosave")
        for _ in range(trials):
            yield from (trial(folder, scenario, with_peer) for scenario in scenarios)


def summarise(records: list[dict]) -> None:
    for scenario in dict.fromkeys(record["scenario"] for record in records):
        runs = [record for record in records if record["scenario"] == scenario]
        theirs = [run["theirs"] for run in runs if run["theirs"] is not None]
        if scenario == "slower":
            caught = Counter(name for run in runs for name, one in run["verdicts"].items() if one == "slower")
            print(f"slower: of {len(runs)} runs, caught", dict(caught))
            print(f"  pytest-benchmark caught {sum(theirs)} of {3 * len(theirs)} benchmarks")
        else:
            print(
                f"{scenario}: {sum(bool(run['failed']) for run in runs)} false failures in {len(runs)} runs"
            )
            print(f"  pytest-benchmark: {sum(map(bool, theirs))} in {len(theirs)}")
        print("  verdicts:", dict(Counter(one for run in runs for one in run["verdicts"].values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", default="unchanged,neighbour,slower", help="any of these, and suite")
    parser.add_argument("--blocks", type=int, default=5)
    parser.add_argument("--trials", type=int, default=20, help="of each scenario in each block")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--log", type=Path, help="add each trial to this file, and sum up all of it")
    arguments = parser.parse_args()
    with arguments.log.open("a+") if arguments.log else tempfile.TemporaryFile("w+") as log:
        for _ in range(arguments.blocks):
            for record in block(arguments.scenarios.split(","), arguments.trials, not arguments.no_peer):
                print(json.dumps(record), file=log, flush=True)
        log.seek(0)
        summarise([json.loads(line) for line in log])


if __name__ == "__main__":
    main()
