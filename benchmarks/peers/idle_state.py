"""A small call on a model with many idle arrays, as mlx_benchmark times it and in a hand-written loop.

python benchmarks/peers/idle_state.py
"""

import argparse
import statistics
import time

import mlx.core as mx
from mlx import nn

from pytest_mlx.measure.workload import Workload

CALLS = 20


class Layer(nn.Linear):
    """Without random weights, of which 50,000 take long to make."""

    def __init__(self):
        nn.Module.__init__(self)
        self.weight, self.bias = mx.array([[1.0, 2.0], [3.0, 4.0]]), mx.array([1.0, 2.0])


def reads(model, x):
    return model.layers[0](x)


def writes(model, x):
    model.layers[0].bias = model.layers[0].bias + x


def evaluates(model, x):
    mx.eval(model.layers[0](x))


def by_hand(fn, model, x):
    layer, start = model.layers[0], time.perf_counter()
    for _ in range(CALLS):
        output = fn(model, x)
        if fn is not evaluates:
            mx.eval(layer.bias if fn is writes else output)
    return (time.perf_counter() - start) / CALLS


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=300)
rounds = parser.parse_args().rounds
for arrays in (2, 50_000):
    model, x = nn.Sequential(*(Layer() for _ in range(arrays // 2))), mx.ones(2)
    for fn in (reads, writes, evaluates):
        workload = Workload(fn, (model, x))
        workload.first_call()
        ours, hand = [], []
        for _ in range(rounds // 2):  # each is as often first as second
            ours.append(workload.time_round(CALLS))
            hand += [by_hand(fn, model, x), by_hand(fn, model, x)]
            ours.append(workload.time_round(CALLS))
        excess = statistics.median(one - other for one, other in zip(ours, hand, strict=True))
        print(f"{arrays} arrays, {fn.__name__}: {statistics.median(hand) * 1e6:.1f} us {excess * 1e6:+.1f}")
