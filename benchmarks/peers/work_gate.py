"""Is the count the same in every process, and is 10% more work always "more"?

python -m benchmarks.peers.work_gate [PROCESSES]

Each process counts five workloads as mlx_benchmark does, with random inputs, at 10 steps and at 11.
"""

import multiprocessing
import os
import sys
from collections import Counter

import mlx.core as mx
from mlx import nn, optimizers

from pytest_mlx.counting.count import count_workload
from pytest_mlx.hardware import detect_hardware
from pytest_mlx.judge.work import compare_work, weights_for
from pytest_mlx.measure.workload import Workload
from pytest_mlx.results.measurement import Measurement

TOLERANCE = 0.05


def compiled():
    layer = nn.Linear(32, 32)
    return lambda x: nn.silu(layer(x)), (16, 32)


def convolution():
    return nn.Conv2d(4, 4, 3, padding=1), (1, 16, 16, 4)


def quantized():
    return nn.QuantizedLinear(128, 128), (2, 128)


def polling():
    return lambda x: x / mx.abs(x).max().item(), (64, 64)


def training():
    layer, optimizer = nn.Linear(32, 32, bias=False), optimizers.SGD(0.01)

    def step(x):
        optimizer.update(layer, nn.value_and_grad(layer, lambda: layer(x).sum())()[1])
        return x

    return step, (8, 32)


def count(build, steps):
    step, shape = build()

    def run(x):
        for _ in range(steps):
            x = step(x)
        return x

    workload = Workload(run, [mx.random.normal(shape)])
    workload.first_call()
    return count_workload(workload)


def count_all(_):
    builds = (compiled, convolution, quantized, polling, training)
    return {(build.__name__, steps): count(build, steps) for build in builds for steps in (10, 11)}


def main(processes=100):
    weights = weights_for(mx.default_device().type.name, detect_hardware())
    saved, outcomes = count_all(None), Counter()
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        for counts in pool.imap(count_all, range(processes)):
            for (name, steps), work in counts.items():
                now, base = ([Measurement(name, TOLERANCE, work=one)] for one in (work, saved[name, 10]))
                found = compare_work(now, base, weights, TOLERANCE)
                outcomes[name, steps, work == saved[name, steps], found.status, found.change] += 1
    for (name, steps, equal, verdict, estimate), times in outcomes.items():
        print(f"{times} of {processes}: {name}, {steps} steps: equal {equal}, {verdict}, {estimate:+.1%}")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
