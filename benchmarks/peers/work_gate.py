"""Is the count the same in every process, and is 10% more work always "more"?

python -m benchmarks.peers.work_gate [RUNS [AT_ONCE]]

One run is saved. Each later run has five unchanged benchmarks, and five that do 11 steps in place of 10.
"""

import hashlib
import json
import sys
import tempfile
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peers.runs import run_pytest

TESTS = """
import os

import mlx.core as mx
import pytest
from mlx import nn, optimizers


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, activation=nn.gelu)
    return lambda x: layer(x, None), (1, 16, 32)


def convolution():
    layer = nn.Conv2d(4, 4, 3, padding=1)
    return lambda x: nn.relu(layer(x)), (1, 16, 16, 4)


def quantized():
    return nn.QuantizedLinear(128, 128), (2, 128)


def polling():
    return lambda x: x / mx.abs(x).max().item(), (64, 64)


def training():
    layer, optimizer = nn.Linear(32, 32), optimizers.SGD(0.01)

    def step(x):
        optimizer.update(layer, nn.value_and_grad(layer, lambda: layer(x).square().mean())()[1])
        return x

    return step, (8, 32)


@pytest.mark.parametrize("build", [encoder, convolution, quantized, polling, training])
@pytest.mark.parametrize("kind", ["unchanged", "changed"])
def test_it(mlx_benchmark, kind, build):
    step, shape = build()
    steps = int(os.environ["STEPS"]) if kind == "changed" else 10

    def run(x):
        for _ in range(steps):
            x = step(x)
        return x

    mlx_benchmark(run, mx.random.normal(shape))
"""


def run(folder, steps, *arguments):
    file = folder / f"{uuid.uuid4()}.json"
    quick = ["--mlx-bench", "--mlx-suite=off", "--benchmark-max-time=0.002"]
    run_pytest(folder, *quick, f"--mlx-json={file}", *arguments, STEPS=str(steps))
    return json.loads(file.read_text())["results"]


def main(runs=100, at_once=1):
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(at_once) as pool:
        folder = Path(name)
        (folder / "test_it.py").write_text(TESTS)
        saved = {one["id"]: one["work"] for one in run(folder, 10, "--mlx-save")}
        print("digest of the saved counts:", hashlib.sha256(repr(saved).encode()).hexdigest()[:12])
        outcomes = Counter()
        for results in pool.map(lambda _: run(folder, 11), range(runs)):
            for one in results:
                count = "the saved count" if one["work"] == saved[one["id"]] else "another count"
                outcomes[one["id"].partition("::")[2], count, one["work_verdict"], one["outcome"]] += 1
    for outcome, times in sorted(outcomes.items(), key=str):
        print(f"{times} of {runs}:", *outcome)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
