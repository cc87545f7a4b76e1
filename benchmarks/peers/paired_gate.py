"""How often --mlx-against fails unchanged code, and how often it catches a slowdown that is known in time.

    python -m benchmarks.peers.paired_gate [RESULTS]

One run holds each of ten workloads under each of --cases, since starting the processes is much of its cost.
Beside it, on the same repository: `asv continuous` and pytest-benchmark's --benchmark-compare-fail. Each run
is appended to the results file as it ends. With --runs=0, the file is only summarised.
"""

import json
import math
import os
import random
import re
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.harness.noise import neighbour
from benchmarks.harness.runs import bench, run_pytest
from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.judge.pairs import MIN_PAIRS, paired_interval
from pytest_mlx.judge.verdicts import classify

WORKLOADS = (Path(__file__).parents[1] / "harness/paired_workloads.py").read_text()
# The slowdown, and the tolerance in percent.
CASES = {"unchanged": (0, 5), "slower10": (0.1, 5), "slower20": (0.2, 5), "slower4": (0.04, 2)}
PEERS_TOLERANCE = 5  # they have one threshold for a whole run
TESTS = """
import pytest
from workloads import WORKLOADS, build

CASES = {cases}
pytestmark = [pytest.mark.parametrize("name", WORKLOADS), pytest.mark.parametrize("case", CASES)]

def test_ours(mlx_benchmark, name, case):
    mlx_benchmark.configure(tolerance=CASES[case][1])
    mlx_benchmark(build(name, CASES[case][0]))

def test_theirs(benchmark, name, case):
    benchmark(build(name, CASES[case][0]))
"""
ASV_SUITE = """
from workloads import WORKLOADS, build

CASES = {cases}

class Suite:
    params = [list(WORKLOADS), list(CASES)]

    def setup(self, name, case):
        self.call = build(name, CASES[case][0])

    def time_call(self, name, case):
        self.call()
"""
# asv's environment borrows this one's MLX, and "installs" the project by copying its one file.
_SITE = "__import__('sysconfig').get_path('purelib')"
ASV_SETTINGS = {
    "version": 1,
    "project": "workloads",
    "repo": ".",
    "branches": ["main"],
    "environment_type": "virtualenv",
    "benchmark_dir": "asv_suite",
    "build_command": [],
    "uninstall_command": [],
    "install_command": [f"python -c \"__import__('shutil').copy('{{build_dir}}/workloads.py', {_SITE})\""],
}


class Study:
    """A repository whose branch `change` has the slowdowns. Each tool returns a row for each benchmark."""

    def __init__(self, folder: Path, cases: list[str], scale: float, asv: str | None) -> None:
        self._folder, self._scale, self._asv = folder, scale, asv
        self._max_time = f"--benchmark-max-time={scale}"
        chosen = {name: CASES[name] for name in cases}
        workloads = WORKLOADS.replace("SCALE = 1\n", f"SCALE = {scale}\n")
        files = {
            "test_gate.py": TESTS.format(cases=chosen),
            "asv_suite/__init__.py": "",
            "asv_suite/suite.py": ASV_SUITE.format(cases=chosen),
            "asv.conf.json": json.dumps(ASV_SETTINGS),
            "workloads.py": workloads,
        }
        (folder / "asv_suite").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        self._git("init", "--initial-branch=main")
        self._git("add", ".")
        self._git("commit", "--message=The base")
        self._git("checkout", "-b", "change")
        (folder / "workloads.py").write_text(workloads.replace("CHANGED = False", "CHANGED = True"))
        self._git("commit", "--all", "--message=The change")
        if asv:  # its environment is made once, outside the timings
            self._run_asv("machine", "--yes")
            self._run_asv("setup")
            (site,) = folder.glob("env/*/lib/*/site-packages")
            (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def ours(self) -> list[dict]:
        limits = (self._max_time, f"--mlx-against-time={120 * self._scale}")
        results = bench(self._folder, "--mlx-suite=off", "--mlx-against=main", *limits, "-k", "test_ours")
        return [
            _row(one["id"], "slower" if one["outcome"] == "failed" else one["verdict"])
            | {"seconds": one["seconds"], "ratios": one["against"]["ratios"]}
            for one in results
        ]

    def asv(self) -> list[dict]:
        flags = (f"--factor={1 + PEERS_TOLERANCE / 100}", "--interleave-rounds", "--no-only-changed")
        output = self._run_asv("continuous", *flags, "main", "change")
        rows = re.findall(r"^\| *([-+~x!]?) *\|.*time_call\('(\w+)', '(\w+)'\)", output, re.MULTILINE)
        if not rows or "failed" in output:
            raise SystemExit(output)
        verdicts = {"+": "slower", "-": "faster"}
        return [
            {"name": name, "case": case, "verdict": verdicts.get(mark, "same")} for mark, name, case in rows
        ]

    def pytest_benchmark(self) -> list[dict]:
        selection = ("-k", "test_theirs", self._max_time)
        self._git("checkout", "main")
        run_pytest(self._folder, *selection, "--benchmark-json=base.json")
        self._git("checkout", "change")
        flags = ("--benchmark-compare=base.json", f"--benchmark-compare-fail=median:{PEERS_TOLERANCE}%")
        done = run_pytest(self._folder, *selection, *flags)
        failed = re.findall(r"(test_theirs\[\S+\]).* has failed", done.stdout + done.stderr)
        names = [one["name"] for one in json.loads((self._folder / "base.json").read_text())["benchmarks"]]
        return [_row(name, "slower" if name in failed else "same") for name in names]

    def _git(self, *words: str) -> None:
        command = ["git", "-c", "user.name=study", "-c", "user.email=study@example.invalid", *words]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)

    def _run_asv(self, *words: str) -> str:
        variables = os.environ | {"HOME": str(self._folder)}  # where it keeps its description of the machine
        command = [str(self._asv), *words]
        done = subprocess.run(command, cwd=self._folder, env=variables, capture_output=True, text=True)
        return done.stdout + done.stderr


def _row(test_id: str, verdict: str) -> dict:
    name, case = test_id.partition("[")[2].removesuffix("]").split("-")
    return {"name": name, "case": case, "verdict": verdict}


def summarise(file: Path) -> None:
    groups = defaultdict(list)
    for run in map(json.loads, file.read_text().splitlines()):
        for case in dict.fromkeys(row["case"] for row in run["rows"]):
            verdicts = [row["verdict"] for row in run["rows"] if row["case"] == case]
            key = run["tool"], f"scale {run['scale']}", "neighbour" if run["neighbour"] else "idle", case
            groups[key].append((verdicts, run["seconds"]))
    for key, runs in sorted(groups.items()):
        counts = Counter(verdict for verdicts, _ in runs for verdict in verdicts)
        failed = sum("slower" in verdicts for verdicts, _ in runs)
        seconds = [seconds for _, seconds in runs]
        print(
            f"{', '.join(key)}: {dict(counts)}; fails {failed} of {len(runs)} runs; "
            f"a whole run takes {statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s"
        )


def resample(file: Path, trials: int = 10_000, most_pairs: int = 30) -> None:
    """Feed the stopping rule with draws from the measured pairs of unchanged code, taken as independent."""
    pools, rng = defaultdict(list), random.Random(0)
    for run in map(json.loads, file.read_text().splitlines()):
        for row in run["rows"]:
            if run["tool"] == "ours" and row["case"] == "unchanged":
                pools["neighbour" if run["neighbour"] else "idle"] += map(math.log, row["ratios"])
    for condition, pool in pools.items():
        counts = Counter[str]()
        for _ in range(trials):
            drawn = rng.choices(pool, k=most_pairs)
            looks = (classify(paired_interval(drawn[:n], 0.05)) for n in range(MIN_PAIRS, most_pairs + 1))
            counts[next((one for one in looks if one != "inconclusive"), "inconclusive")] += 1
        print(
            f"{condition}, {len(pool)} unchanged pairs: median {statistics.median(pool):+.1%}, "
            f"standard deviation {statistics.stdev(pool):.1%}; resampled, {dict(counts)}"
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("results", nargs="?", type=Path, help="a file of JSON lines, which is added to")
    parser.add_argument("--runs", type=int, default=10, help="of each tool")
    parser.add_argument("--minutes", type=float, default=600, help="no run starts after this")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["unchanged", "slower10"])
    parser.add_argument("--neighbour", action="store_true", help="beside a process that comes and goes")
    parser.add_argument(
        "--scale",
        type=float,
        default=1.0,
        help="of the workloads, --benchmark-max-time and --mlx-against-time",
    )
    parser.add_argument("--tools", nargs="+", choices=("ours", "asv", "pytest_benchmark"), default=["ours"])
    parser.add_argument("--asv", default="asv", help="its command; its environment needs virtualenv")
    arguments = parse(parser, runs=1, cases=["slower10"], scale=0.01, tools=["ours", "pytest_benchmark"])
    if arguments.tools != ["ours"] and any(CASES[one][1] != PEERS_TOLERANCE for one in arguments.cases):
        parser.error(f"the other tools are run only at a tolerance of {PEERS_TOLERANCE}%")
    if not arguments.runs and not arguments.results:
        parser.error("--runs=0 needs a file of results")
    deadline = time.monotonic() + 60 * arguments.minutes
    settings = {"scale": arguments.scale, "neighbour": arguments.neighbour}
    with tempfile.TemporaryDirectory() as folder:
        asv = arguments.asv if "asv" in arguments.tools else None
        results = arguments.results or Path(folder, "results.jsonl")
        study = Study(Path(folder), arguments.cases, arguments.scale, asv)
        for tool in arguments.tools * arguments.runs:
            if (start := time.monotonic()) > deadline:
                break
            with neighbour(arguments.neighbour):
                rows = getattr(study, tool)()
            run = {"tool": tool, **settings, "seconds": time.monotonic() - start, "rows": rows}
            with results.open("a") as file:
                print(json.dumps(run), file=file)
        summarise(results)
        if not arguments.runs:
            resample(results)


if __name__ == "__main__":
    main()
