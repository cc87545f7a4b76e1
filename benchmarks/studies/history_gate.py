"""How often the history fails unchanged code, and how often it catches a slowdown.

    python -m benchmarks.studies.history_gate

Every run is a new process, with the README's commands. Each history is ten saved runs, and is made anew.
With --gpu the benchmarks are bandwidth kernels that become 10% slower, and the built-in suite is off.
"""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.noise import neighbour
from benchmarks.harness.runs import bench
from benchmarks.harness.scripts import parse, parser_for

WORKLOADS = Path(__file__).parents[1] / "harness/history_workloads.py"


def one_history(scenarios: list[str], gpu: bool, pytest_flags: list[str]) -> Iterator[dict]:
    selection = ["--mlx-suite=off", "-k", "test_kernel"] if gpu else ["-k", "not test_kernel"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(WORKLOADS, folder / "test_workloads.py")
        for scenario in scenarios:
            flags = {"saving": ["--mlx-save"], "slower": ["--mlx-suite=off"]}.get(scenario, [])
            slowdown = "1" if scenario != "slower" else "1.1" if gpu else "2"
            with neighbour(scenario == "neighbour"):
                results = bench(folder, *selection, *flags, *pytest_flags, SLOWDOWN=slowdown)
            yield {"scenario": scenario, "results": results}


def summarise(records: list[dict]) -> None:
    for scenario in dict.fromkeys(record["scenario"] for record in records):
        runs = [record["results"] for record in records if record["scenario"] == scenario]
        runs = [run for run in runs if any(one["change"] for one in run)]  # a first run cannot fail
        results = [one for run in runs for one in run]
        failed = sum(any(one["outcome"] != "passed" for one in run) for run in runs)
        print(
            f"{scenario}: {failed} of {len(runs)} runs failed;",
            dict(Counter(one["verdict"] for one in results)),
        )
        if scenario == "slower":
            print("  missed:", dict(Counter(one["id"] for one in results if one["verdict"] != "slower")))
        else:
            print(
                *(f"  {one['id']}: {one['failure']}\n" for one in results if one["failure"]), sep="", end=""
            )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--histories", type=int, default=5)
    parser.add_argument("--saving", type=int, default=10, help="runs in each history")
    for scenario, count in (("idle", 2), ("neighbour", 3), ("slower", 1)):
        parser.add_argument(f"--{scenario}", type=int, default=count, help="runs against each history")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--log", type=Path, help="add each run to this file, and sum up all of it")
    parser.add_argument("pytest_flags", nargs="*", help="after --, further flags for every run")
    quick = ["--mlx-suite=off", "-k", "convolution", "--benchmark-max-time=0.02"]
    arguments = parse(parser, histories=1, saving=1, idle=0, neighbour=1, pytest_flags=quick)
    names = ("saving", "idle", "neighbour", "slower")
    scenarios = [name for name in names for _ in range(getattr(arguments, name))]
    with arguments.log.open("a+") if arguments.log else tempfile.TemporaryFile("w+") as log:
        for _ in range(arguments.histories):
            for record in one_history(scenarios, arguments.gpu, arguments.pytest_flags):
                print(json.dumps(record), file=log, flush=True)
        log.seek(0)
        summarise([json.loads(line) for line in log])


if __name__ == "__main__":
    main()
