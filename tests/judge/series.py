"""Made-up runs, judged and stored as a real one is."""

import itertools
import math
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from pytest_mlx.bench.history_judge import measure_until_settled
from pytest_mlx.counting.work import OperationWork, Work
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.judge.baseline import Saved
from pytest_mlx.report.wording import worded
from pytest_mlx.results.measurement import Measurement
from pytest_mlx.results.records import METHOD, Past, Result, Run

MAC = HardwareInfo("M3 Max", 64, 400, 40, backend="metal", virtual=False, cpu_cores=16, model="Mac15,9")
GUEST = replace(MAC, virtual=True)
ID = "test_it.py::test_it"


def result(seconds=1.0, **fields):
    usual = {"id": ID, "device": "gpu", "rounds": 60, "spread": 0.04, "peak_memory_bytes": 10**8}
    return Result(seconds=seconds, **usual | fields)


def run(index, *results, hardware=MAC, mlx="0.32.5", **fields):
    time = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=index)).isoformat()
    return Run(hardware, results, time, commit=f"c{index:04}", versions={"MLX": mlx}, **fields)


def matmuls(count, **fields):
    one = OperationWork(count, count * 10**9, count * 10**8, ("float16",))
    work = Work(one.calls, one.flops, one.bytes, 0, frozenset(one.dtypes), {"Matmul": one}, repeatable=True)
    return replace(work, **fields)


def steady(generator):
    while True:
        yield math.exp(generator.gauss(0, 0.005))


def long_tailed(generator):
    while True:
        yield math.exp(0.03 * generator.expovariate(1) ** 1.5)


def two_speed(generator):
    slow = False
    while True:
        slow ^= generator.random() < (0.3 if slow else 0.1)
        yield (1.5 if slow else 1) * math.exp(generator.gauss(0, 0.02))


def drifting(generator):
    level = 0
    while True:
        level = 0.9 * level + generator.gauss(0, 0.03)
        yield math.exp(level)


class Series:
    """One benchmark on one machine, whose speed in each measurement comes from `noise`."""

    def __init__(self, saved=5, noise=steady, seed=0, hardware=None, **fields):
        self.past, self.acceptances, self.measurements = [], [], 0
        self._speeds = noise(random.Random(seed))
        self.hardware = hardware or (MAC if noise is steady else GUEST)
        # A run's median over its fastest round. Speeds also change within a run, about one time in four.
        self._scatters = itertools.cycle(
            {steady: [1.002], two_speed: [1.03, 1.03, 1.03, 1.5]}.get(noise, [1.2])
        )
        for _ in range(saved):
            self.step(save=True, **fields)

    def step(
        self,
        slowdown=1.0,
        /,
        *,
        save=False,
        tolerance=0.05,
        own_tolerance=None,
        fail_on=(),
        method=METHOD,
        mlx="0.32.5",
        timed=True,
        limits=(),
        **fields,
    ):
        """`slowdown` may be a list, with a value for each measurement."""
        works = list(slowdown) if isinstance(slowdown, list) else [slowdown] * 3

        def measure():
            self.measurements += 1
            fastest = works.pop(0) * next(self._speeds)
            median = fastest * next(self._scatters)
            times = {"seconds": median, "samples": (fastest, median, median)} if timed else {"seconds": None}
            return Measurement.stored(
                Past(result(**times, **fields, tolerance=own_tolerance), this), tolerance
            )

        def is_slow(measured):
            return any(
                one.metric == "time" and one.is_regression
                for one in saved.results(measured, fail_on)[0].findings
            )

        this = run(len(self.past), hardware=self.hardware, method=method, mlx=mlx)
        first = measure()
        saved = Saved(lambda _: reversed(self.past), self.acceptances, first, this, tolerance)
        (found,) = saved.results(measure_until_settled(first, measure, is_slow, 0), fail_on)
        found = worded(replace(found, tolerance=own_tolerance, findings=(*found.findings, *limits)))
        if found.failure:
            found = replace(found, outcome="failed")
        if save:
            self.past.append(Past(found, this))
        return found
