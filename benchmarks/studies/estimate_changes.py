"""Whether --mlx-estimate fails the changes that slow a full-size model on a GPU, and passes the others.

    python -m benchmarks.studies.estimate_changes --measure    on a large GPU: write the data files
    python -m benchmarks.studies.estimate_changes              anywhere: estimate, and compare with them

A change that is measured 10% slower should be `more`, and one that is within 2% should not.
"""

import gc
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness.changes import CHANGES, UNCHANGED, build
from benchmarks.harness.runs import bench
from benchmarks.harness.scripts import parse, parser_for
from pytest_mlx.counting.work import METAL
from pytest_mlx.judge.verdicts import Policy, judge
from pytest_mlx.options import DEFAULT_TOLERANCE
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import Past
from pytest_mlx.results.result_file import read_run

MACHINE, TIMES = "estimate_changes_machine.json", "estimate_changes_times.json"
HARMFUL, HARMLESS = 0.10, 0.02
PAIRS = 10
TESTS = """
import pytest
from benchmarks.harness.changes import build

@pytest.mark.parametrize(("workload", "change"), {cases!r})
def test_change(mlx_benchmark, tmp_path, workload, change):
    mlx_benchmark(build(workload, change, tmp_path))
"""


def measure_machine(data, folder):
    """Keep what an estimate reads of the suite. CUDA takes minutes to compile its quantized kernels."""
    results = bench(folder, "--mlx-suite=only", "-k", "bandwidth or matmul or dispatch")
    run = json.loads((folder / "result.json").read_text())
    keys = ("id", "kind", "name", "device", "outcome", "seconds", "bandwidth_gbs", "gflops")
    results = [{key: one[key] for key in keys} for one in results]
    kept = {"hardware": run["hardware"], "versions": run["versions"], "results": results}
    (data / MACHINE).write_text(json.dumps(kept, indent=1) + "\n")


def time_in_turns(base, changed):
    """Return the base's median time, and the quartiles of the pairs' ratios. Sides go first by turns."""
    seconds = {base: [], changed: []}
    for pair in range(-2, PAIRS):
        for call in (base, changed) if pair % 2 else (changed, base):
            start = time.perf_counter()
            call()
            if pair >= 0:  # the first calls compile
                seconds[call].append(time.perf_counter() - start)
    ratios = [after / before for before, after in zip(*seconds.values(), strict=True)]
    return {
        "base_seconds": round(statistics.median(seconds[base]), 5),
        "ratio_quartiles": [round(one, 4) for one in statistics.quantiles(ratios)],
    }


def measure_changes(data, folder, cases):
    """The unchanged model is timed against a copy of itself, which shows the noise."""
    os.environ["MLX_ENABLE_CACHE_THRASHING_CHECK"] = "0"  # CUDA would raise once it has seen many graphs
    import mlx.core as mx

    times = json.loads((data / TIMES).read_text()) if (data / TIMES).exists() else {}
    for workload, change in cases:
        found = time_in_turns(build(workload, UNCHANGED, folder), build(workload, change, folder))
        print(f"{workload}, {change}: {found}", flush=True)
        times[f"{workload}, {change}"] = found
        rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(one)}" for name, one in times.items())
        (data / TIMES).write_text(f"{{\n{rows}\n}}\n")
        gc.collect()
        mx.clear_cache()


def estimate_changes(data, folder, cases):
    """Return each case's result, with its run."""
    (folder / "test_changes.py").write_text(TESTS.format(cases=cases))
    bench(folder, f"--mlx-estimate={data / MACHINE}")
    run = read_run(folder / "result.json")
    return {case: Past(result, run) for case, result in zip(cases, run.results, strict=True)}


def work_finding(changed, base):
    sides = ([Measurement.stored(one, DEFAULT_TOLERANCE)] for one in (changed, base))
    findings = judge(*sides, Policy(METAL, compare_times=lambda *_: None))  # an estimate has its own weights
    return next(one for one in findings if one.metric == "work")


def report(data, estimated):
    times = json.loads((data / TIMES).read_text())
    print(f"Measured on {json.loads((data / MACHINE).read_text())['hardware']['device_name']}\n")
    print("| Workload | Change | Measured (quartiles) | Estimated | Verdict |\n|---|---|--:|--:|---|")
    harmful, harmless, bases = [], [], []
    for (workload, change), past in estimated.items():
        timed, base = times[f"{workload}, {change}"], estimated[workload, UNCHANGED]
        low, measured, high = (ratio - 1 for ratio in timed["ratio_quartiles"])
        seconds, verdict = past.result.estimate.seconds, work_finding(past, base).status
        is_more = verdict == "more"
        if change == UNCHANGED:
            bases.append((workload, seconds, timed["base_seconds"]))
        elif measured >= HARMFUL:
            harmful.append(is_more)
            verdict += "" if is_more else ", **missed**"
        elif abs(measured) <= HARMLESS:
            harmless.append(is_more)
            verdict += ", **false alarm**" if is_more else ""
        rise = f"{seconds / base.result.estimate.seconds - 1:+.1%}" if seconds else "none"
        print(f"| {workload} | {change} | {measured:+.1%} ({low:+.1%} to {high:+.1%}) | {rise} | {verdict} |")
    print(f"\n`more`: {sum(harmful)} of {len(harmful)} that are {HARMFUL:.0%} slower, ", end="")
    print(f"and {sum(harmless)} of {len(harmless)} that are within {HARMLESS:.0%}")
    for workload, seconds, measured in bases:
        print(f"{workload}: {seconds:.4f} s estimated / {measured:.4f} s measured = {seconds / measured:.2f}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--measure", action="store_true", help="time the suite and the changes on this GPU")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent, help="the data files' folder")
    parser.add_argument("--only", default="", help="only the rows that contain this text, and their bases")
    options = parse(parser, only="GELU")
    cases = []
    for workload, changes in CHANGES.items():
        if chosen := [change for change in changes if options.only in f"{workload}, {change}"]:
            cases += [(workload, change) for change in (UNCHANGED, *chosen)]
    if not cases:
        parser.error(f"no row contains {options.only!r}")
    data = options.data.resolve()
    with tempfile.TemporaryDirectory() as name:
        if options.measure:
            data.mkdir(parents=True, exist_ok=True)
            measure_machine(data, Path(name))
            measure_changes(data, Path(name), cases)
        else:
            report(data, estimate_changes(data, Path(name), cases))


if __name__ == "__main__":
    main()
