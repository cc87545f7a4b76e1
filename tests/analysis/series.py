"""Made-up runs, judged and stored as a real one is."""

import math
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from pytest_mlx.analysis.baseline import Past, find_baseline
from pytest_mlx.analysis.verdicts import Rules
from pytest_mlx.bench.history_judge import Patience, history_failure, settle, with_failure
from pytest_mlx.results.records import Result, Run
from vllm_mlx.hardware import HardwareInfo

MAC = HardwareInfo("M3 Max", 64, 400, 40, backend="metal", virtual=False, cpu_cores=16, model="Mac15,9")
ID = "test_it.py::test_it"


def result(seconds=1.0, control=1.0, control_name="memory", **fields):
    usual = {
        "id": ID,
        "device": "gpu",
        "rounds": 60,
        "spread": 0.04,
        "peak_memory_bytes": 10**8,
        "control_seconds": {control_name: control},
        "control_spread": {control_name: 0.03},
    }
    return Result(seconds=seconds, **usual | fields)


def run(index, *results, hardware=MAC, mlx="0.32.5", **fields):
    time = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=index)).isoformat()
    return Run(hardware, results, time, commit=f"c{index:04}", versions={"MLX": mlx}, **fields)


class Series:
    """One benchmark on one machine. `noise` is the spread between runs that no control explains."""

    def __init__(self, saved=5, noise=0.0, drift=0.0, seed=0, bare_metal=False, benchmarks=3, **fields):
        self.past, self.acceptances, self.pauses, self.measurements = [], [], [], 0
        self._random = random.Random(seed)
        self._noise, self._drift, self._fields = noise, drift, fields
        self._bare_metal, self._benchmarks = bare_metal, benchmarks
        for _ in range(saved):
            self.step(save=True)

    def step(self, work=1.0, machine=1.0, *, save=False, mlx="0.32.5", tolerance=0.05, fail_on=(), **fields):
        """`work` and `machine` may be lists, with a value for each attempt."""
        # Half of the variance stays with the process; half is new in each measurement.
        sigma = self._noise / math.sqrt(2)
        process = self._random.gauss(0, sigma)
        works, machines = (list(one) if isinstance(one, list) else [one] * 3 for one in (work, machine))

        def measure():
            self.measurements += 1
            speed = machines.pop(0) * math.exp(self._random.gauss(0, self._drift))
            seconds = works.pop(0) * speed * math.exp(process + self._random.gauss(0, sigma))
            return result(seconds, speed, **self._fields | fields)

        baseline = find_baseline(reversed(self.past), self.acceptances)
        rules = Rules(tolerance, self._benchmarks, {"MLX": mlx}, saving=save)
        found = settle(measure(), measure, baseline, rules, Patience(sleep=self.pauses.append))
        found = with_failure(found, history_failure(found, baseline, fail_on, self._bare_metal))
        found = replace(found, outcome="failed" if found.failure else "passed")
        if save:
            self.past.append(Past(found, run(len(self.past), found, mlx=mlx)))
        return found
