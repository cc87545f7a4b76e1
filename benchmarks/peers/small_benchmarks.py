"""How long 100 small benchmarks take here, and with another checkout of the plugin, in turns.

python benchmarks/peers/small_benchmarks.py OTHER_CHECKOUT
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from runs import ENVIRONMENT, bench

TEST = """
import mlx.core as mx, mlx.nn as nn, pytest

def step(model, cache, x):
    cache[0] = model(x)[0]

@pytest.mark.parametrize("width", range(16, 176, 16))
@pytest.mark.parametrize("kind", ["add", "matmul", "softmax", "layer", "state"])
def test_small(mlx_benchmark, kind, width):
    x, model = mx.ones((8, width)), nn.Sequential(nn.Linear(width, width), nn.GELU())
    calls = {"add": (mx.add, x, x), "matmul": (mx.matmul, x, x.T), "softmax": (mx.softmax, x)}
    mlx_benchmark(*(calls | {"layer": (model, x), "state": (step, model, mx.zeros_like(x), x)})[kind])
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("other", type=Path)
paths = {"here": ENVIRONMENT["PYTHONPATH"]}
paths["other"] = os.pathsep.join([str(parser.parse_args().other.resolve()), paths["here"]])
seconds = dict.fromkeys(paths, 0.0)
with tempfile.TemporaryDirectory() as name:
    Path(name, "test_it.py").write_text(TEST)
    for side in ("here", "other", "other", "here"):
        start = time.perf_counter()
        assert len(bench(Path(name), "--mlx-suite=off", PYTHONPATH=paths[side])) == 50
        seconds[side] += time.perf_counter() - start
here, other = seconds.values()
print(f"{here:.0f} s against {other:.0f} s: {here / other:.2f} times")
